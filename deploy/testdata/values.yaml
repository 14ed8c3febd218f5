image: registry.example/keeplb:2
imagePullPolicy: Always
imagePullSecrets: [a, b]
priorityClass: {create: false, name: mine}
classes: [example.com/lb]
serviceSelector: team in (a, b),!old
defaultForwarding: pod
ignoreExcludeLabel: true
logLevel: debug
election:
  unicast: true
  tolerations: [{key: lb, operator: Exists}]
speaker: {port: 9500, markMask: "0x7f00000", iptablesBackend: legacy}
podMonitor: {enabled: true, labels: {release: prom}}
prometheusRule: {enabled: true}
