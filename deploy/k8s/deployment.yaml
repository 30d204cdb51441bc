# One GPU worker. Supply an image that has Headrace with its gpu extra, and the service:
#   kubectl create configmap headrace-service --from-file=service.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: headrace
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: headrace}
  template:
    metadata:
      labels: {app.kubernetes.io/name: headrace}
    spec:
      # Above worker.drain_timeout_s plus the time to close.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: headrace
          command: [headrace, run, /service/service.yaml, --backend, tensorrt, --http, "0.0.0.0:8080"]
          env:
            - {name: KAFKA_BROKERS, value: "kafka:9092"}
            - {name: XDG_CACHE_HOME, value: /cache}
          ports:
            - {name: http, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            failureThreshold: 12
          readinessProbe:
            httpGet: {path: /readyz, port: http}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
          resources:
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: service, mountPath: /service, readOnly: true}
            - {name: cache, mountPath: /cache}
      volumes:
        - name: service
          configMap: {name: headrace-service}
        - name: cache
          emptyDir: {}
