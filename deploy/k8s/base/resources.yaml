apiVersion: v1
kind: ConfigMap
metadata:
  name: search-f435e89af5
  labels:
    app.kubernetes.io/name: headrace
    app.kubernetes.io/instance: search
immutable: true
data:
  service.yaml: |
    name: search
    kafka:
      brokers: ${KAFKA_BROKERS:-localhost:9092}
    models:
      minilm:
        source: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
        precision: fp16
    workflows:
      embed:
        inputs:
          text: str
        nodes:
          tokens:
            op: tokenize
            reads:
              text: request.text
            config:
              tokenizer: hf://Xenova/all-MiniLM-L6-v2/tokenizer.json
              max_length: 256
          encoder:
            op: infer
            reads: tokens
            config:
              model: minilm
          pooled:
            op: mean_pool
            reads:
              x: encoder.last_hidden_state
              mask: tokens.attention_mask
          unit:
            op: normalize
            reads:
              x: pooled.y
        outputs:
          embedding: unit.y
    endpoints:
      embed:
        workflow: embed
---
apiVersion: batch/v1
kind: Job
metadata:
  name: search-topics-f3c8fe3e4e
  labels:
    app.kubernetes.io/name: headrace
    app.kubernetes.io/instance: search
    app.kubernetes.io/component: topics
spec:
  backoffLimit: 6
  ttlSecondsAfterFinished: 600
  template:
    metadata:
      labels:
        app.kubernetes.io/name: headrace
        app.kubernetes.io/instance: search
        app.kubernetes.io/component: topics
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: topics
        image: headrace-gpu:0.2.0
        command:
        - headrace
        args:
        - topics
        - /service/service.yaml
        - --create
        env:
        - name: HOME
          value: /cache
        - name: XDG_CACHE_HOME
          value: /cache
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef:
              name: search
              key: HF_TOKEN
              optional: true
        - name: KAFKA_BROKERS
          valueFrom:
            secretKeyRef:
              name: search
              key: KAFKA_BROKERS
        resources:
          requests:
            cpu: '100m'
            memory: '512Mi'
          limits:
            memory: '512Mi'
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - name: service
          mountPath: /service
          readOnly: true
        - name: tmp
          mountPath: /tmp
        - name: cache
          mountPath: /cache
      volumes:
      - name: service
        configMap:
          name: search-f435e89af5
          items:
          - key: service.yaml
            path: service.yaml
      - name: tmp
        emptyDir: {}
      - name: cache
        emptyDir: {}
      restartPolicy: Never
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: search-default
  labels:
    app.kubernetes.io/name: headrace
    app.kubernetes.io/instance: search
    app.kubernetes.io/component: worker
    headrace/variant: default
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: headrace
      app.kubernetes.io/instance: search
      app.kubernetes.io/component: worker
      headrace/variant: default
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  progressDeadlineSeconds: 3600
  template:
    metadata:
      labels:
        app.kubernetes.io/name: headrace
        app.kubernetes.io/instance: search
        app.kubernetes.io/component: worker
        headrace/variant: default
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: worker
        image: headrace-gpu:0.2.0
        command:
        - headrace
        args:
        - run
        - /service/service.yaml
        - --backend
        - tensorrt
        - --http
        - 0.0.0.0:8080
        - --variant
        - default
        env:
        - name: HOME
          value: /cache
        - name: XDG_CACHE_HOME
          value: /cache
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef:
              name: search
              key: HF_TOKEN
              optional: true
        - name: KAFKA_BROKERS
          valueFrom:
            secretKeyRef:
              name: search
              key: KAFKA_BROKERS
        resources:
          requests:
            cpu: '2'
            memory: '8Gi'
          limits:
            memory: '8Gi'
            nvidia.com/gpu: 1
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - name: service
          mountPath: /service
          readOnly: true
        - name: tmp
          mountPath: /tmp
        - name: cache
          mountPath: /cache
        ports:
        - name: http
          containerPort: 8080
        startupProbe:
          httpGet:
            path: /healthz
            port: http
          periodSeconds: 2
          timeoutSeconds: 5
          failureThreshold: 150
        readinessProbe:
          httpGet:
            path: /readyz
            port: http
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 2
        livenessProbe:
          httpGet:
            path: /healthz
            port: http
          periodSeconds: 10
          timeoutSeconds: 5
          failureThreshold: 6
      volumes:
      - name: service
        configMap:
          name: search-f435e89af5
          items:
          - key: service.yaml
            path: service.yaml
      - name: tmp
        emptyDir: {}
      - name: cache
        emptyDir: {}
      terminationGracePeriodSeconds: 45
      tolerations:
      - key: nvidia.com/gpu
        operator: Exists
        effect: NoSchedule
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: search-default
  labels:
    app.kubernetes.io/name: headrace
    app.kubernetes.io/instance: search
    app.kubernetes.io/component: worker
    headrace/variant: default
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: headrace
      app.kubernetes.io/instance: search
      app.kubernetes.io/component: worker
      headrace/variant: default
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: search-default
  labels:
    app.kubernetes.io/name: headrace
    app.kubernetes.io/instance: search
    app.kubernetes.io/component: worker
    headrace/variant: default
spec:
  scaleTargetRef:
    name: search-default
  minReplicaCount: 1
  maxReplicaCount: 6
  triggers:
  - type: kafka
    metadata:
      bootstrapServersFromEnv: KAFKA_BROKERS
      version: '2.1.0'
      consumerGroup: search
      topic: search.embed.requests
      lagThreshold: '1000'
      offsetResetPolicy: earliest
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: search
  labels:
    app.kubernetes.io/name: headrace
    app.kubernetes.io/instance: search
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: headrace
      app.kubernetes.io/instance: search
      app.kubernetes.io/component: worker
  podMetricsEndpoints:
  - port: http
    path: /metrics
    honorLabels: true
