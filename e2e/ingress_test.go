//go:build e2e

package e2e

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"debug/elf"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/cert"

	"github.com/keeplb/keeplb/e2e/lab"
	"github.com/keeplb/keeplb/e2e/rig"
)

// TestIngress follows docs/ingress.md. Only the address in the example's subnet is changed.
func TestIngress(t *testing.T) {
	f := parallel(t)
	const manifest = "examples/traefik/traefik.yaml"
	vip := netip.MustParseAddr("198.18.43.10")
	f.loadTraefikAs(regexp.MustCompile(`image: (\S+)`).FindStringSubmatch(f.repositoryFile(manifest))[1])

	t.Cleanup(func() {
		if t.Failed() {
			f.dump() // while Traefik is still there
		}
		f.kubectl("delete", "--ignore-not-found", "-n", "traefik", "service/traefik")
		f.kubectl("delete", "--ignore-not-found", "--wait=false", "-f", rig.Path(manifest), "-f", rig.Path("examples/traefik/subnet.yaml"))
	})
	f.must(f.Apply(f.ctx, strings.ReplaceAll(f.repositoryFile("examples/traefik/subnet.yaml"), "192.0.2.10", vip.String())))
	f.kubectl("apply", "-f", rig.Path(manifest))

	for _, name := range []string{"shop", "api", "blog"} {
		f.create(f.app(name, "n3"), name, func(s *corev1.Service) { s.Spec.Type, s.Spec.Ports = corev1.ServiceTypeClusterIP, s.Spec.Ports[:1] })
	}
	certificate, key, err := cert.GenerateSelfSignedCertKey("shop.example.com", nil, nil)
	f.must(err)
	_, err = f.API.CoreV1().Secrets(f.ns).Create(f.ctx, &corev1.Secret{
		ObjectMeta: metav1.ObjectMeta{Name: "shop-tls"}, Type: corev1.SecretTypeTLS,
		Data: map[string][]byte{corev1.TLSCertKey: certificate, corev1.TLSPrivateKeyKey: key},
	}, metav1.CreateOptions{})
	f.must(err)
	f.kubectl("apply", "-n", f.ns, "-f", rig.Path("examples/traefik/ingress.yaml"))

	f.await("Traefik to run", func() error { return f.RolledOut(f.ctx, "traefik", "traefik") })
	f.await("the VIP in the Ingress's status", func() error {
		if is := f.kubectl("get", "ingress", "example", "-n", f.ns, "-o", "jsonpath={.status.loadBalancer.ingress[*].ip}"); is != vip.String() {
			return fmt.Errorf("it has %q", is)
		}
		return nil
	})

	// The client trusts only the Secret's certificate, and every name leads to the VIP.
	source, trusted := netip.MustParseAddr("198.18.2.11"), x509.NewCertPool()
	trusted.AppendCertsFromPEM(certificate)
	client := &http.Client{Timeout: rig.Timeout, Transport: &http.Transport{
		DisableKeepAlives: true, TLSClientConfig: &tls.Config{RootCAs: trusted},
		DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			_, port, _ := net.SplitHostPort(address)
			return f.Client.From(source).DialContext(ctx, network, net.JoinHostPort(vip.String(), port))
		},
	}}
	for _, route := range []struct{ url, answer string }{
		{"http://shop.example.com/cart", "200 shop-"},
		{"http://shop.example.com/api/orders", "200 api-"},
		{"http://blog.example.com/api", "200 blog-"},
		{"https://shop.example.com/", "200 shop-"},
		{"https://shop.example.com/api/secure", "200 api-"},
		{"http://other.example.com/", "404 "},
	} {
		f.await(fmt.Sprintf("%s to answer %q", route.url, route.answer), func() error {
			request, err := http.NewRequestWithContext(f.ctx, http.MethodGet, route.url, nil)
			f.must(err)
			response, err := client.Do(request)
			if err != nil {
				return err
			}
			defer func() { _ = response.Body.Close() }()
			body, err := io.ReadAll(response.Body)
			if answer := fmt.Sprintf("%d %s", response.StatusCode, body); err == nil && !strings.HasPrefix(answer, route.answer) {
				return fmt.Errorf("it answers %q", answer)
			}
			return err
		})
	}
	logged := regexp.MustCompile(`(?m)^` + regexp.QuoteMeta(source.String()) + ` .*"GET /api/secure HTTP/1.1" 200`)
	f.await("the client's address in the access log", func() error {
		if log := f.kubectl("logs", "-n", "traefik", "-l", "app=traefik", "--tail=-1"); !logged.MatchString(log) {
			return fmt.Errorf("the log is:\n%s", log)
		}
		return nil
	})
}

// loadTraefikAs stands in for a registry: it gives the nodes an image of the real program.
func (f *fixture) loadTraefikAs(image string) {
	f.t.Helper()
	path, err := lab.Tool(f.ctx, "traefik")
	f.must(err)
	program, err := os.ReadFile(path)
	f.must(err)
	files := map[string][]byte{"traefik": program}
	// It needs no library, but a position-independent build needs the loader.
	headers, err := elf.NewFile(bytes.NewReader(program))
	f.must(err)
	if section := headers.Section(".interp"); section != nil {
		name, err := section.Data()
		f.must(err)
		loader := strings.TrimRight(string(name), "\x00")
		files[loader[1:]], err = os.ReadFile(loader)
		f.must(err)
	}
	layer := bytes.NewBuffer(make([]byte, 0, len(program)+1<<20))
	f.writeTar(layer, files)

	archive, err := os.Create(filepath.Join(f.t.TempDir(), "traefik.tar"))
	f.must(err)
	f.writeTar(archive, map[string][]byte{
		"layer.tar":     layer.Bytes(),
		"manifest.json": fmt.Appendf(nil, `[{"RepoTags": [%q], "Config": "config.json", "Layers": ["layer.tar"]}]`, image),
		"config.json": fmt.Appendf(nil, `{"os": "linux", "architecture": %q, "config": {"Entrypoint": ["/traefik"]},
			"rootfs": {"type": "layers", "diff_ids": ["sha256:%x"]}}`, runtime.GOARCH, sha256.Sum256(layer.Bytes())),
	})
	f.must(archive.Close())
	f.must(f.LoadImage(f.ctx, archive.Name()))
}

func (f *fixture) writeTar(to io.Writer, files map[string][]byte) {
	f.t.Helper()
	w := tar.NewWriter(to)
	for _, name := range slices.Sorted(maps.Keys(files)) {
		f.must(w.WriteHeader(&tar.Header{Name: name, Mode: 0o755, Size: int64(len(files[name]))}))
		_, err := w.Write(files[name])
		f.must(err)
	}
	f.must(w.Close())
}
