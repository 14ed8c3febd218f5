package cluster

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
)

// Scope says which Services are keeplb's.
type Scope struct {
	// Classes lists load balancer classes; the empty one stands for Services without a class.
	Classes  []string
	Selector labels.Selector
}

// Covers reports whether the Service has one of the classes and matches the selector.
func (s Scope) Covers(service *corev1.Service) bool {
	class := ""
	if service.Spec.LoadBalancerClass != nil {
		class = *service.Spec.LoadBalancerClass
	}
	return slices.Contains(s.Classes, class) && s.Selector.Matches(labels.Set(service.Labels))
}

// Serves reports whether keeplb owes the Service a load balancer.
func (s Scope) Serves(service *corev1.Service) bool {
	return WantsBalancer(service) && s.Covers(service)
}

// WantsBalancer reports whether the Service wants a load balancer from anyone.
func WantsBalancer(service *corev1.Service) bool {
	return service.Spec.Type == corev1.ServiceTypeLoadBalancer && service.DeletionTimestamp == nil
}
