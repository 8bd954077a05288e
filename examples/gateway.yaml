# A service behind an existing Gateway, which must allow routes from this namespace. First:
#
#   kubectl create secret generic chat --from-literal=api-key=...
apiVersion: serving.baton.dev/v1alpha1
kind: InferenceService
metadata:
  name: chat
spec:
  model: ibm-granite/granite-3.1-1b-a400m-instruct
  servedModelName: chat
  apiKeySecretRef: {name: chat, key: api-key}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: chat
spec:
  parentRefs:
    - {name: public, namespace: gateways}
  hostnames: [chat.example.com]
  rules:
    # Not `/`: /metrics and /ready take no API key.
    - matches:
        - path: {type: PathPrefix, value: /v1}
      backendRefs:
        - {name: chat, port: 8000}
      # These cover a whole response, so a gateway's default would cut a long stream. 0s turns them off.
      # An idle timeout has no field here: set the gateway's own above the longest wait for a first token.
      timeouts:
        request: 0s
        backendRequest: 0s
