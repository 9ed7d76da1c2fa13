# Needs CloudNativePG 1.27, PostgreSQL 18, and Kubernetes with image volumes.
# The extension's image must be built for the Debian release of the server's image.
apiVersion: postgresql.cnpg.io/v1
kind: Cluster
metadata:
  name: synapse
spec:
  instances: 2
  imageName: ghcr.io/cloudnative-pg/postgresql:18-minimal-trixie
  storage:
    size: 50Gi
  bootstrap:
    initdb: {database: synapse, owner: synapse, encoding: UTF8, localeCollate: C, localeCType: C}
  postgresql:
    shared_preload_libraries: [synapse_prune]
    extensions:
      - name: synapse-prune
        image:
          reference: registry.example.org/synapse-prune:18-trixie
---
apiVersion: postgresql.cnpg.io/v1
kind: Database
metadata:
  name: synapse
spec:
  cluster: {name: synapse}
  name: synapse
  owner: synapse
  extensions:
    - name: synapse_prune
