# The label asks the embedded policy to send this pod to the Zun virtual node.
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
