apiVersion: v2
name: baton
description: A scheduler for LLM inference, with its gateway and its prefill and decode workers
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
