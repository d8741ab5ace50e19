# Two replicas of the server behind a Service. It needs rbac.yaml, the image that build-image makes,
# and two Secrets in the namespace sandbox-driver:
#
#   kubectl -n sandbox-driver create secret generic tokens --from-file tokens
#   kubectl -n sandbox-driver create secret tls tls --cert cert.pem --key key.pem
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sandbox-driver
  namespace: sandbox-driver
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: sandbox-driver}
  template:
    metadata:
      labels: {app.kubernetes.io/name: sandbox-driver}
    spec:
      serviceAccountName: sandbox-driver
      enableServiceLinks: false
      # The pause below, the server's 25 s for its calls, and some to spare.
      terminationGracePeriodSeconds: 35
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: sandbox-driver}
      containers:
        - name: server
          image: localhost/sandbox-driver:0.1.0
          args:
            - serve
            - --listen=0.0.0.0:7070
            - --token-file=/etc/sandbox-driver/tokens
            - --tls-cert=/etc/sandbox-driver/tls.crt
            - --tls-key=/etc/sandbox-driver/tls.key
          env:
            # Add &policies=enforced if the cluster enforces NetworkPolicy and has a podPidsLimit.
            - name: SANDBOX_RUNTIME
              value: kubernetes://?namespace=sandboxes
          ports:
            - {name: https, containerPort: 7070}
          readinessProbe:
            httpGet: {path: /health, port: https, scheme: HTTPS}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /health, port: https, scheme: HTTPS}
            timeoutSeconds: 5
          lifecycle:
            # The Service goes on sending connections for a moment after the Pod is deleted.
            preStop:
              sleep: {seconds: 3}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: secrets, mountPath: /etc/sandbox-driver, readOnly: true}
      volumes:
        - name: secrets
          projected:
            defaultMode: 0440
            sources:
              - secret: {name: tokens}
              - secret: {name: tls}
---
apiVersion: v1
kind: Service
metadata:
  name: sandbox-driver
  namespace: sandbox-driver
spec:
  selector: {app.kubernetes.io/name: sandbox-driver}
  ports:
    - {name: https, port: 7070, targetPort: https}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: sandbox-driver
  namespace: sandbox-driver
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: sandbox-driver}
