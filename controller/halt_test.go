package controller

import (
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
)

const firstDeployment = "ibm-cloud-provider-ip-192-0-2-1"

func TestRefusedUpgradeIsReportedAndGoesOn(t *testing.T) {
	homeLab(t, func(w *world) {
		w.add("a")
		w.add("b")
		w.refusing("update", "deployments", "denied by the change freeze")
		w.upgrade("keeplb:2")
		w.want("early warnings", w.count("a", "UpgradeHalted"), 0)
		w.pass(5 * time.Minute)
		for _, name := range []string{"a", firstDeployment} {
			w.want("warnings of "+name, w.count(name, "UpgradeHalted", "ibm-system/"+firstDeployment, "denied by the change freeze"), 1)
		}
		w.wantCondition("a", "Serving")

		w.failing(nil)
		w.pass(time.Minute)
		w.want("upgraded", w.running("keeplb:2"), 2)
		w.pass(time.Hour)
		w.want("warnings in all", w.count("a", "UpgradeHalted"), 1)
	})
}

func TestRefusedUpgradeHoldsUpNoEdit(t *testing.T) {
	homeLab(t, func(w *world) {
		w.add("web")
		w.locked(func() error { w.api.banned = "keeplb:2"; return nil })
		w.upgrade("keeplb:2")
		w.change("web", ports(443))
		w.want("listeners", w.record(vip).Services[0].Listeners, "[TCP/443]")
		w.pass(5 * time.Minute)
		w.wantEvent("web", "UpgradeHalted", "the policy bans this image")
	})
}

func TestEveryHaltNamesItsCause(t *testing.T) {
	for cause, obstruct := range map[string]func(*world){
		"exceeded quota: pods": func(w *world) {
			w.frozen = true
			edit(w, deploymentOf(vip), func(d *appsv1.Deployment) {
				d.Status.Conditions = []appsv1.DeploymentCondition{{
					Type: appsv1.DeploymentReplicaFailure, Status: corev1.ConditionTrue, Message: "exceeded quota: pods"}}
			})
		},
		"exceeded quota: deployments": func(w *world) {
			w.refusing("create", "deployments", "exceeded quota: deployments")
			w.delete(deploymentOf(vip))
		},
		"example.com/backup": func(w *world) {
			edit(w, deploymentOf(vip), func(d *appsv1.Deployment) { d.Finalizers = []string{"example.com/backup"} })
			w.delete(deploymentOf(vip))
		},
	} {
		t.Run(cause, func(t *testing.T) {
			homeLab(t, func(w *world) {
				w.add("a")
				w.add("b")
				w.upgrade(brokenImage)
				obstruct(w)
				w.pass(5 * time.Minute)
				w.wantEvent("a", "UpgradeHalted", firstDeployment, cause)
				w.want("b's image", w.deployment("192.0.2.2").Spec.Template.Spec.Containers[0].Image, "keeplb:1")
			})
		})
	}
}

func TestUpgradePassesAPausedDeploymentThatIsGone(t *testing.T) {
	homeLab(t, func(w *world) {
		w.add("a")
		w.add("b")
		w.frozen = true
		w.upgrade("keeplb:2")
		w.change("a", annotated("keeplb.io/paused=true"))
		w.delete(deploymentOf(vip))
		w.frozen = false
		w.pass(time.Minute)
		w.want("b's image", w.deployment("192.0.2.2").Spec.Template.Spec.Containers[0].Image, "keeplb:2")
	})
}
