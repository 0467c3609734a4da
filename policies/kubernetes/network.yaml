# Seals turns where no pod may take its own interfaces down.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: agentnode-sealed
spec:
  podSelector: {matchLabels: {agentnode.network: sealed}}
  policyTypes: [Ingress, Egress]
---
# Before it is sealed, and before its command starts, a pod shows that it can reach its canary.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: agentnode-probing
spec:
  podSelector: {matchLabels: {agentnode.network: probing}}
  policyTypes: [Ingress, Egress]
  egress:
    - to: [{podSelector: {matchLabels: {agentnode.network: canary}}}]
---
# The canary lets sealed pods in, so that only their own policy can stop them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: agentnode-canary
spec:
  podSelector: {matchLabels: {agentnode.network: canary}}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchExpressions: [{key: agentnode.network, operator: Exists}]}}]
