apiVersion: v2
name: baton
description: Language model serving, with prefill and decode in separate pods
type: application
version: 0.1.0
appVersion: 0.1.0
# The first release in which a CRD's CEL rules can tell a new object from a stored one.
kubeVersion: ">=1.30.0-0"
