# What an API server sends for a Deployment's pod: 5 kB as JSON. It passes every Deny check of Zun
# and gets two warnings, for its probe and its requests.
kind: AdmissionReview
apiVersion: admission.k8s.io/v1
request:
  uid: 0df28fbd-5f5f-4c1e-9a3b-6a1e8b0f7c42
  kind: &kind {group: "", version: v1, kind: Pod}
  resource: &resource {group: "", version: v1, resource: pods}
  requestKind: *kind
  requestResource: *resource
  namespace: shop
  operation: CREATE
  userInfo:
    username: system:serviceaccount:kube-system:replicaset-controller
    uid: 6c1f7a52-0b8e-4d55-8f0e-2f4c9d3b7a19
    groups: [system:serviceaccounts, "system:serviceaccounts:kube-system", system:authenticated]
  oldObject: null
  dryRun: false
  options: {kind: CreateOptions, apiVersion: meta.k8s.io/v1}
  object:
    kind: Pod
    apiVersion: v1
    metadata:
      generateName: checkout-7d9c6b5f48-
      namespace: shop
      labels:
        app.kubernetes.io/name: checkout
        app.kubernetes.io/version: 2.14.1
        pod-template-hash: 7d9c6b5f48
        pod-usher.io/target: zun
      annotations: {prometheus.io/port: "9090", prometheus.io/scrape: "true"}
      ownerReferences:
        - apiVersion: apps/v1
          kind: ReplicaSet
          name: checkout-7d9c6b5f48
          uid: 3b1d2c9e-7f64-4a0b-b5d8-91e0c4a7f263
          controller: true
          blockOwnerDeletion: true
      managedFields:
        - manager: kube-controller-manager
          operation: Update
          apiVersion: v1
          time: "2026-03-02T09:14:07Z"
          fieldsType: FieldsV1
          fieldsV1:
            f:metadata:
              f:annotations: {.: {}, f:prometheus.io/port: {}, f:prometheus.io/scrape: {}}
              f:generateName: {}
              f:labels:
                .: {}
                f:app.kubernetes.io/name: {}
                f:app.kubernetes.io/version: {}
                f:pod-template-hash: {}
                f:pod-usher.io/target: {}
              f:ownerReferences: {.: {}, 'k:{"uid":"3b1d2c9e-7f64-4a0b-b5d8-91e0c4a7f263"}': {}}
            f:spec:
              f:containers:
                k:{"name":"checkout"}:
                  .: {}
                  f:args: {}
                  f:env:
                    .: {}
                    k:{"name":"CATALOG_URL"}: &plain {.: {}, f:name: {}, f:value: {}}
                    k:{"name":"CURRENCY"}: &referring
                      {.: {}, f:name: {}, f:valueFrom: {.: {}, f:configMapKeyRef: {}}}
                    k:{"name":"LOG_LEVEL"}: *plain
                    k:{"name":"PAYMENTS_URL"}: *plain
                    k:{"name":"POD_NAME"}: {.: {}, f:name: {}, f:valueFrom: {.: {}, f:fieldRef: {}}}
                    k:{"name":"REGION"}: *referring
                  f:image: {}
                  f:imagePullPolicy: {}
                  f:name: {}
                  f:ports:
                    .: {}
                    k:{"containerPort":8080,"protocol":"TCP"}: &port
                      {.: {}, f:containerPort: {}, f:name: {}, f:protocol: {}}
                    k:{"containerPort":9090,"protocol":"TCP"}: *port
                  f:readinessProbe:
                    .: {}
                    f:failureThreshold: {}
                    f:httpGet: {.: {}, f:path: {}, f:port: {}, f:scheme: {}}
                    f:periodSeconds: {}
                    f:successThreshold: {}
                    f:timeoutSeconds: {}
                  f:resources: {.: {}, f:requests: {.: {}, f:cpu: {}, f:memory: {}}}
                  f:terminationMessagePath: {}
                  f:terminationMessagePolicy: {}
              f:dnsPolicy: {}
              f:enableServiceLinks: {}
              f:restartPolicy: {}
              f:schedulerName: {}
              f:securityContext: {}
              f:terminationGracePeriodSeconds: {}
    spec:
      volumes:
        - name: kube-api-access-x7k2p
          projected:
            defaultMode: 420
            sources:
              - serviceAccountToken: {expirationSeconds: 3607, path: token}
              - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
              - downwardAPI:
                  items: [{path: namespace, fieldRef: {apiVersion: v1, fieldPath: metadata.namespace}}]
      containers:
        - name: checkout
          image: registry.example.com/shop/checkout:2.14.1
          args: ["--listen=:8080", "--metrics=:9090"]
          ports:
            - {name: http, containerPort: 8080, protocol: TCP}
            - {name: metrics, containerPort: 9090, protocol: TCP}
          env:
            - {name: CATALOG_URL, value: "https://catalog.shop.example.com"}
            - {name: PAYMENTS_URL, value: "https://payments.shop.example.com"}
            - {name: LOG_LEVEL, value: info}
            - {name: CURRENCY, valueFrom: {configMapKeyRef: {name: checkout, key: currency}}}
            - {name: REGION, valueFrom: {configMapKeyRef: {name: checkout, key: region}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: metadata.name}}}
          resources: {requests: {cpu: 250m, memory: 256Mi}}
          volumeMounts:
            - name: kube-api-access-x7k2p
              readOnly: true
              mountPath: /var/run/secrets/kubernetes.io/serviceaccount
          readinessProbe:
            httpGet: {path: /ready, port: http, scheme: HTTP}
            timeoutSeconds: 1
            periodSeconds: 10
            successThreshold: 1
            failureThreshold: 3
          terminationMessagePath: /dev/termination-log
          terminationMessagePolicy: File
          imagePullPolicy: IfNotPresent
      restartPolicy: Always
      terminationGracePeriodSeconds: 30
      dnsPolicy: ClusterFirst
      serviceAccountName: default
      serviceAccount: default
      securityContext: {}
      schedulerName: default-scheduler
      tolerations:
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 300}
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 300}
      priority: 0
      enableServiceLinks: true
      preemptionPolicy: PreemptLowerPriority
    status: {}
