//go:build e2e

package e2e

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/keeplb/keeplb/e2e/lab"
	"github.com/keeplb/keeplb/e2e/rig"
)

func ofClass(class string) option {
	return func(s *corev1.Service) { s.Spec.LoadBalancerClass = &class }
}

// leftAlone fails if keeplb has written to the Service. A later Service must have been served first.
func (f *fixture) leftAlone(name string) {
	f.t.Helper()
	for _, entry := range f.service(name).ManagedFields {
		if strings.Contains(entry.Manager, "keeplb") {
			f.t.Errorf("keeplb wrote to %s: %s", name, entry.FieldsV1)
		}
	}
	if s := f.service(name); len(s.Status.Conditions) > 0 {
		f.t.Errorf("%s has the conditions %v", name, s.Status.Conditions)
	}
}

func TestServiceFields(t *testing.T) {
	f := parallel(t)
	app := f.app("web", "n1")
	f.create(app, "foreign", ofClass("example.com/other"))
	vip := f.expose(app, "web", ofClass("keeplb.io/keeplb"))

	f.stage("class", func(f *fixture) {
		f.servedAt("web", vip)
		f.leftAlone("foreign")
	})
	f.stage("named ports", func(f *fixture) {
		// The name stands for another number in this pod.
		d := app.Deployment("n2", 1)
		d.Spec.Template.Spec.Containers[0].Ports[0].ContainerPort = 8081
		_, err := f.API.AppsV1().Deployments(f.ns).Create(f.ctx, d, metav1.CreateOptions{})
		f.must(err)
		f.amend("web", withoutNodePorts, func(s *corev1.Service) {
			s.Spec.Ports[0].TargetPort, s.Spec.Ports[1].TargetPort = intstr.FromString("web"), intstr.FromString("dgram")
		})
		f.seesExactly(f.Client, rig.Port80(vip), rig.Answer.Node, "n1", "n2")
		f.await("each pod to answer on its own port", func() error {
			for range 6 {
				answer, err := rig.Call(f.ctx, f.Client, "tcp", rig.Port80(vip))
				if err != nil || answer.Rest != map[string]string{"n1": "8080", "n2": "8081"}[answer.Node()] {
					return fmt.Errorf("the answer is %v, with %w", answer, err)
				}
			}
			return nil
		})
	})
	draining := rig.App{Namespace: f.ns, Name: "draining", DrainSeconds: 600}
	f.stage("a new selector", func(f *fixture) {
		f.must(f.Scale(f.ctx, draining, map[string]int32{"n3": 1}))
		f.edit("web", func(s *corev1.Service) { s.Spec.Selector = draining.Service("").Spec.Selector })
		f.seesExactly(f.Client, rig.Port80(vip), rig.Answer.Node, "n3")
	})
	t.Cleanup(func() {
		_, _ = f.Kubectl(f.ctx, nil, "delete", "pods", "-n", f.ns, "-l", "node=n3", "--grace-period=1", "--wait=false")
	})
	f.stage("terminating endpoints", func(f *fixture) {
		open, err := rig.Open(f.ctx, f.Client, "tcp", rig.Port80(vip))
		f.must(err)
		defer open.Close()
		traffic := f.trickle(vip)
		f.must(f.Scale(f.ctx, draining, map[string]int32{"n3": 0}))
		f.await("the only endpoint to be terminating", func() error {
			all, err := f.API.DiscoveryV1().EndpointSlices(f.ns).List(f.ctx, metav1.ListOptions{LabelSelector: discoveryv1.LabelServiceName + "=web"})
			f.must(err)
			for _, slice := range all.Items {
				if len(slice.Endpoints) == 1 && *slice.Endpoints[0].Conditions.Terminating {
					return nil
				}
			}
			return fmt.Errorf("the slices are %v", all.Items)
		})
		f.unharmed(traffic)
		// A ready pod takes all new connections, and the open one stays where it is.
		f.app(draining.Name, "n1")
		f.seesExactly(f.Client, rig.Port80(vip), rig.Answer.Node, "n1")
		if answer, err := open.Ask(rig.Timeout); err != nil || answer.Node() != "n3" {
			f.t.Errorf("the open connection got %v and %v", answer, err)
		}
	})
}

func TestServiceProxyMode(t *testing.T) {
	f := parallel(t)
	app := f.app("web", "n2")
	vip := f.expose(app, "web", private, annotated("keeplb.io/forwarding", "service-proxy"))
	served := func(mode corev1.LoadBalancerIPMode) {
		t.Helper()
		holder, _ := f.pair(vip)
		f.await(fmt.Sprint("ipMode ", mode), func() error {
			saved := f.run(holder.Host, "iptables-save", "-t", "nat")
			byProxy := strings.Contains(saved, fmt.Sprintf("-A KUBE-SERVICES -d %s/32", vip))
			if is := *f.service("web").Status.LoadBalancer.Ingress[0].IPMode; is != mode || byProxy != (mode == corev1.LoadBalancerIPModeVIP) {
				return fmt.Errorf("it is %s, and kube-proxy has rules: %t", is, byProxy)
			}
			return nil
		})
		f.seesExactly(f.Client, rig.Port80(vip), rig.Answer.Node, "n2")
		f.seesExactly(f.Node(3).Host, rig.Port80(vip), rig.Answer.Node, "n2")
		f.inSync(vip)
	}
	served(corev1.LoadBalancerIPModeVIP)
	holder, _ := f.pair(vip)
	f.seesExactly(f.Client, rig.Port80(vip), f.forwardingNode, holder.Name)
	nodePort := uint16(f.service("web").Spec.Ports[0].NodePort)
	f.answers(f.Neighbor, "tcp", netip.AddrPortFrom(holder.IP(lab.Private), nodePort))
	f.shutOut(f.Client, netip.AddrPortFrom(vip, nodePort))

	f.amend("web", annotated("keeplb.io/forwarding", "nodeport"))
	served(corev1.LoadBalancerIPModeProxy)
}
