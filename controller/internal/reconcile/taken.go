package reconcile

import (
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

// watchLag is how long a watch may take to bring an object that the API server says exists.
const watchLag = 5 * time.Second

// nameTakenError says that another Deployment has the name that a load balancer needs. It is
// worded for the user, with the fix.
type nameTakenError string

func (e nameTakenError) Error() string { return string(e) }

// outlastsARace takes the outcome of a creation, and reports whether the name has been taken for
// too long to wait for the watch. The mirror hides a Deployment that we deleted and a finalizer keeps.
func (s *balancerState) outlastsARace(err error, now time.Time) bool {
	if !apierrors.IsAlreadyExists(err) {
		s.taken = time.Time{}
		return false
	}
	if s.taken.IsZero() {
		s.taken = now
	}
	return now.Sub(s.taken) >= watchLag
}
