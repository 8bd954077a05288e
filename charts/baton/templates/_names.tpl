{{- define "baton.name" -}}
{{ .Release.Name }}-operator
{{- end }}

{{- define "baton.selector" -}}
app.kubernetes.io/name: baton
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: operator
{{- end }}

{{- define "baton.labels" -}}
{{ include "baton.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- /* Takes the root context and further labels. */}}
{{- define "baton.labelsWith" -}}
{{ merge (include "baton.labels" (first .) | fromYaml) (last . | default dict) | toYaml }}
{{- end }}
