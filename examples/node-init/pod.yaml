# Pending until the script has run on a node. Then it prints "hi".
apiVersion: v1
kind: Pod
metadata:
  name: reader
  labels: {needs-host-setup: "true"}
spec:
  restartPolicy: Never
  containers:
    - name: reader
      image: busybox
      command: [cat, /test.txt]
      volumeMounts:
        - {name: file, mountPath: /test.txt, readOnly: true}
  volumes:
    - name: file
      hostPath: {path: /mnt/stateful_partition/home/test.txt, type: File}
