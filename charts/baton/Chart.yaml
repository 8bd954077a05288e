apiVersion: v2
name: baton
description: Language model serving, with prefill and decode in separate pods
type: application
version: 0.1.0
appVersion: 0.1.0
# Routers use the `sleep` lifecycle hook.
kubeVersion: ">=1.30.0-0"
