package deploy

import (
	"strings"
	"testing"
)

func TestManualHasEveryValue(t *testing.T) {
	manual := read(t, "../docs/install.md")
	var check func(prefix string, values map[string]any)
	check = func(prefix string, values map[string]any) {
		for key, value := range values {
			if strings.Contains(manual, "\n| `"+prefix+key+"` |") {
				continue
			}
			if nested, _ := value.(map[string]any); len(nested) > 0 {
				check(prefix+key+".", nested)
			} else {
				t.Errorf("the value %s is not in the manual", prefix+key)
			}
		}
	}
	check("", decode[map[string]any](t, read(t, "chart/values.yaml")))
}
