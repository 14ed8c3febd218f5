# A reserved address goes only to a Service that says it is an ingress controller. Put a free one of yours here.
apiVersion: v1
kind: ConfigMap
metadata:
  name: ingress
  namespace: ibm-system
  labels:
    keeplb.io/subnets: ""
data:
  subnets.yaml: |
    subnets:
      - name: ingress
        addresses: [192.0.2.10]
        type: public
        reserved: true
        namespaces: [traefik]
