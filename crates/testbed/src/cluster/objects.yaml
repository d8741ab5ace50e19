---
# The testbed makes a volume for each claim of this class.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: testbed
  annotations:
    storageclass.kubernetes.io/is-default-class: "true"
provisioner: kubernetes.io/no-provisioner
---
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: marked
handler: marked
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: urgent
value: 1000000
