package controller

import (
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// namesakeText names the Deployment and the fix.
var namesakeText = []string{"ibm-system/ibm-cloud-provider-ip-192-0-2-1", "is not keeplb's", "Delete it"}

// namesake returns somebody else's Deployment with the name of a VIP's.
func namesake(vip string) *appsv1.Deployment {
	d := deploymentOf(vip)
	d.Spec = appsv1.DeploymentSpec{
		Replicas: new(int32(0)), Selector: &metav1.LabelSelector{MatchLabels: pairs([]string{"app=other"})},
		Strategy: appsv1.DeploymentStrategy{RollingUpdate: &appsv1.RollingUpdateDeployment{}},
	}
	return d
}

// usurp puts a namesake in the place of a VIP's Deployment, faster than the controller can restore it.
func (w *world) usurp(vip string) {
	d := namesake(vip)
	resource, _ := resourceOf(d)
	w.locked(func() error {
		if err := w.api.delete(resource, d.Namespace, d.Name); err != nil {
			return err
		}
		return w.api.create(d)
	})
	w.settle()
}

func TestRemovedLabelsAreRepaired(t *testing.T) {
	homeLab(t, func(w *world) {
		w.add("web")
		before := w.deployment(vip)
		edit(w, before, func(d *appsv1.Deployment) { d.Labels = nil })
		w.settle()
		w.want("labels", w.deployment(vip).Labels, before.Labels)
		w.wantEvent("web", "DeploymentRepaired", "metadata.labels")

		w.stop()
		edit(w, before, func(d *appsv1.Deployment) { d.Labels, d.Annotations = nil, nil })
		w.start()
		w.want("labels, with the record lost too", w.deployment(vip).Labels, before.Labels)
		w.want("the Deployment stays", w.deployment(vip).UID, before.UID)
		w.wantCondition("web", "Serving", vip)
	})
}

func TestNamesakesAddressIsNotHandedOut(t *testing.T) {
	homeLab(t, func(w *world) {
		w.setSubnets(`[{addresses: [192.0.2.1-192.0.2.2]}]`)
		w.create(namesake(vip))
		w.settle()
		w.add("pinned", asking(vip))
		w.wantRefused("pinned", "AddressUnavailable", namesakeText...)
		w.add("any")
		w.wantAddresses("any", "192.0.2.2")
		w.add("last")
		w.wantRefused("last", "NoAddress", namesakeText...)

		w.delete(namesake(vip))
		w.settle()
		w.wantCondition("pinned", "Serving", vip)
	})
}

func TestNamesakeOfALiveLoadBalancerIsReported(t *testing.T) {
	for _, restart := range []bool{false, true} {
		homeLab(t, func(w *world) {
			w.add("web")
			if w.usurp(vip); restart {
				w.start()
			}
			w.pass(time.Minute)
			w.wantAddresses("web", vip)
			w.wantCondition("web", "DeploymentFailed", namesakeText...)
			w.wantEvent("web", namesakeText...)

			w.delete(namesake(vip))
			w.settle()
			w.wantCondition("web", "Serving", vip)
		})
	}
}

func TestNamesakeOutlivesTheService(t *testing.T) {
	homeLab(t, func(w *world) {
		w.add("web")
		w.usurp(vip)
		before := w.deployment(vip)
		w.remove("web")
		w.pass(time.Minute)
		w.want("the Service is gone", w.service("web") == nil, true)
		w.want("the namesake", w.deployment(vip), before)
	})
}

func TestNamesakeOutlivesSharers(t *testing.T) {
	homeLab(t, func(w *world) {
		w.add("web", annotated(shareKey))
		w.add("dns", annotated(shareKey), ports(53))
		w.wantAddresses("dns", vip)
		w.usurp(vip)
		for _, name := range []string{"web", "dns"} {
			w.remove(name)
			w.pass(time.Minute)
			w.want(name+" is gone", w.service(name) == nil, true)
		}
	})
}

func TestNameKeptByAFinalizerIsReported(t *testing.T) {
	homeLab(t, func(w *world) {
		w.add("web")
		edit(w, deploymentOf(vip), func(d *appsv1.Deployment) { d.Finalizers = []string{"example.com/backup"} })
		w.remove("web")
		w.add("web")
		w.pass(2 * time.Minute)
		w.wantRefused("web", "DeploymentFailed", "ibm-system/ibm-cloud-provider-ip-192-0-2-1", "finalizers")

		edit(w, deploymentOf(vip), func(d *appsv1.Deployment) { d.Finalizers = nil })
		w.pass(time.Minute)
		w.wantCondition("web", "Serving", vip)
	})
}
