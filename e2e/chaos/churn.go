package chaos

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/retry"
)

// change has been made in the model, and apply makes it in the cluster.
type change struct {
	what  string
	apply func(context.Context) error
}

// churn returns the zero change if the model does not allow it.
type churn func(*run) change

// mostServices keeps a step's checks short.
const mostServices = 7

var churns = []churn{
	createAny, createAny, createAny, shareAny, deleteAny, deleteAny, switchMode, switchMode, movePort, editPool, editPool, editPool,
}

func createAny(c *run) change {
	if len(c.services) >= mostServices {
		return change{}
	}
	return c.create(pick(c.random, modes), pick(c.random, []corev1.IPFamilyPolicy{singleStack, dualStack}))
}

func (c *run) create(m mode, families corev1.IPFamilyPolicy) change {
	s := &service{group: &group{key: fmt.Sprint("key-", c.next()), families: families}, mode: m, port: 80}
	apply := c.add(s)
	return change{fmt.Sprintf("create %s (%s, %s)", s.name, m, families), apply}
}

func shareAny(c *run) change {
	if len(c.services) >= mostServices {
		return change{}
	}
	return c.share(pick(c.random, c.served()))
}

func (c *run) share(host *service) change {
	s := &service{group: host.group, mode: host.mode, port: 1000 + c.next()}
	apply := c.add(s)
	return change{fmt.Sprintf("create %s on the address of %s", s.name, host.name), apply}
}

func (c *run) add(s *service) func(context.Context) error {
	s.name, s.waiting = fmt.Sprint("s", c.serial), c.pool == broken
	c.services = append(c.services, s)
	return func(ctx context.Context) error {
		object := c.app.Service(s.name)
		s.shape(object)
		_, err := c.API.CoreV1().Services(c.app.Namespace).Create(ctx, object, metav1.CreateOptions{})
		return err
	}
}

func deleteAny(c *run) change {
	s := pick(c.random, c.services)
	// A sharer that is still waiting may find its host gone, and then rightly gets another address.
	hosting := slices.ContainsFunc(c.services, func(other *service) bool { return other != s && other.group == s.group && other.waiting })
	if !s.waiting && (hosting || len(c.served()) <= 2) {
		return change{}
	}
	c.services = slices.DeleteFunc(c.services, func(other *service) bool { return other == s })
	return change{"delete " + s.name, func(ctx context.Context) error {
		return c.API.CoreV1().Services(c.app.Namespace).Delete(ctx, s.name, metav1.DeleteOptions{})
	}}
}

func switchMode(c *run) change {
	s := pick(c.random, c.services)
	if slices.ContainsFunc(c.services, func(other *service) bool { return other != s && other.group == s.group }) {
		return change{} // sharers keep to one mode
	}
	s.mode = pick(c.random, slices.DeleteFunc(slices.Clone(modes), func(m mode) bool { return m == s.mode }))
	return change{fmt.Sprintf("switch %s to %s", s.name, s.mode), c.update(s)}
}

func movePort(c *run) change {
	s := pick(c.random, c.services)
	s.port = 1000 + c.next()
	return change{fmt.Sprintf("move %s to port %d", s.name, s.port), c.update(s)}
}

func (c *run) update(s *service) func(context.Context) error {
	return func(ctx context.Context) error {
		api := c.API.CoreV1().Services(c.app.Namespace)
		return retry.RetryOnConflict(retry.DefaultBackoff, func() error {
			object, err := api.Get(ctx, s.name, metav1.GetOptions{})
			if err == nil {
				s.shape(object)
				_, err = api.Update(ctx, object, metav1.UpdateOptions{})
			}
			return err
		})
	}
}

func editPool(c *run) change {
	return c.setPool(pick(c.random, slices.DeleteFunc([]pool{whole, narrowed, broken}, func(p pool) bool { return p == c.pool })))
}

func (c *run) setPool(p pool) change {
	c.pool = p
	for _, s := range c.services {
		s.waiting = s.waiting && p == broken
	}
	return change{p.what, func(ctx context.Context) error { return c.SetSubnets(ctx, c.app.Namespace, p.yaml) }}
}
