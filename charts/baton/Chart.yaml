apiVersion: v2
name: baton
description: Language model serving, with prefill and decode in separate pods
type: application
version: 0.1.0
appVersion: 0.1.0
# The first release in which a CRD's CEL rules are stable.
kubeVersion: ">=1.29.0-0"
