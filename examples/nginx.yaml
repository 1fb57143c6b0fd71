# The label asks the default policy, or examples/policy.yaml, to send this pod to the Zun virtual node.
apiVersion: v1
kind: Pod
metadata:
  name: nginx
  labels:
    pod-usher.io/target: zun
spec:
  containers:
    - name: nginx
      image: nginx
