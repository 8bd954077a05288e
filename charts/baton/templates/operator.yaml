{{- $values := pick .Values "images" "defaults" | toJson }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "baton.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "baton.labels" . | nindent 4 }}
data:
  values.json: {{ $values | quote }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "baton.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "baton.labels" . | nindent 4 }}
spec:
  # There is no leader election, so two must never run together. Serving does not need the operator.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels: {{- include "baton.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "baton.labels" . | nindent 8 }}
      annotations:
        checksum/values: {{ $values | sha256sum | quote }}
    spec:
      serviceAccountName: {{ include "baton.name" . }}
      enableServiceLinks: false
      securityContext: {{- toYaml .Values.operator.podSecurityContext | nindent 8 }}
      {{- with .Values.images.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ if kindIs "string" . }}{{ . | quote }}{{ else }}{{ .name | quote }}{{ end }}
        {{- end }}
      {{- end }}
      {{- with .Values.operator.nodeSelector }}
      nodeSelector: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.operator.tolerations }}
      tolerations: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.operator.affinity }}
      affinity: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.operator.priorityClassName }}
      priorityClassName: {{ . | quote }}
      {{- end }}
      containers:
        - name: operator
          image: {{ .Values.images.control | quote }}
          imagePullPolicy: {{ .Values.images.pullPolicy }}
          command: [baton, operator]
          args:
            - --values=/etc/baton/values.json
            - --health-port=8080
            {{- range .Values.watchNamespaces }}
            - --namespace={{ . }}
            {{- end }}
          env:
            # Without it kopf looks the UID up in /etc/passwd, and fails.
            - name: POD_ID
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          ports:
            - {name: metrics, containerPort: 8080}
          startupProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 2
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /health, port: metrics}
            timeoutSeconds: 5
          resources: {{- toYaml .Values.operator.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: values, mountPath: /etc/baton, readOnly: true}
      volumes:
        - name: values
          configMap:
            name: {{ include "baton.name" . }}
