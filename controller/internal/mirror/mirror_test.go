package mirror

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// Each step is a verb, a UID and a version, about one object. The watch lags behind our writes, or leads them.
func TestWritesAndTheWatchInAnyOrder(t *testing.T) {
	for steps, want := range map[string]string{
		"watch a 1, wrote a 3, watch a 2":               "3",
		"wrote a 9, watch a 10":                         "10",
		"watch a 2, gone a 3, wrote a 2":                "",
		"watch a 1, deleted a 1, watch a 2":             "",
		"watch a 1, deleted a 1, wrote b 3, gone a 2":   "3",
		"watch a 1, gone a 2, watch b 3, deleted a 1":   "3",
		"watch a 1, wrote a 5, relist _ 6":              "",
		"watch a 1, deleted a 1, gone a 2, watch b 3":   "3",
		"wrote a 2, watch a 2, wrote a 3, gone a 4":     "",
		"watch a 1, wrote a 2, watch a 3, watch a 3000": "3000",
	} {
		m := New(Options[*corev1.Node]{Terms: func(n *corev1.Node) []string { return []string{n.ResourceVersion} }})
		watch := stream[*corev1.Node]{m}
		for step := range strings.SplitSeq(steps, ", ") {
			words := strings.Fields(step)
			node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "n", UID: types.UID(words[1]), ResourceVersion: words[2]}}
			var err error
			switch words[0] {
			case "watch":
				err = watch.Update(node)
			case "gone":
				err = watch.Delete(node)
			case "relist":
				err = watch.Replace(nil, words[2])
			case "wrote":
				m.Wrote(node)
			case "deleted":
				m.Deleted(node)
			}
			if err != nil {
				t.Fatal(err)
			}
		}
		got := ""
		if node := m.Get("n"); node != nil {
			got = node.ResourceVersion
		}
		if got != want || len(m.index) != len(m.List()) || len(m.Find(want)) != len(m.List()) {
			t.Errorf("%s: got version %q and index %v, want %q", steps, got, m.index, want)
		}
	}
}
