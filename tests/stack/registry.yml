# The one account is `tester`, with the password `not-a-real-password`.
version: 0.1
storage:
  filesystem:
    rootdirectory: /tmp/registry
http:
  addr: :5000
auth:
  htpasswd:
    realm: agentnode-tests
    path: /stack/htpasswd
