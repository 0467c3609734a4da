# All that agentnode needs, in the one namespace where its turns run. Bind the Role to people too.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: agentnode
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: agentnode
rules:
  # `patch` moves a pod under the deny-all policy.
  - {apiGroups: [""], resources: [pods], verbs: [create, get, list, watch, patch, delete]}
  # A WebSocket is opened with GET, which later clusters also check as `create`.
  - {apiGroups: [""], resources: [pods/exec], verbs: [get, create]}
  # The guest, and sessions.
  - {apiGroups: [""], resources: [configmaps, persistentvolumeclaims], verbs: [create, get, list, delete]}
  # To see that no other policy lets a sealed pod out.
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: agentnode
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: agentnode}
subjects:
  - {kind: ServiceAccount, name: agentnode}
