{{- if .Values.priorityClass.create }}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ required "priorityClass.create needs a priorityClass.name" .Values.priorityClass.name | quote }}
  labels:
    app.kubernetes.io/name: keeplb
value: {{ int .Values.priorityClass.value }}
description: Keeps load balancers running when a node is short of resources.
{{- end }}
