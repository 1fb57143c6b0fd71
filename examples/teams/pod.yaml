# The rule in placement.yaml sends this pod to the batch pool.
apiVersion: v1
kind: Pod
metadata:
  name: report
  labels: {tier: batch}
spec:
  containers:
    - {name: main, image: nginx}
