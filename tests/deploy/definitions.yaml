# The part of each custom resource that Headrace could use, with the names and types that its project documents:
# KEDA's ScaledObject, authentication and Apache Kafka scaler pages, and the Prometheus operator's API reference.
# KEDA's own definition takes any text as a trigger's metadata or a parameter's name. These take only the documented.
keda.sh/v1alpha1/ScaledObject:
  required: [scaleTargetRef, triggers]
  x-kubernetes-validations: [{rule: self.minReplicaCount <= self.maxReplicaCount}]
  properties:
    scaleTargetRef:
      type: object
      required: [name]
      properties: {name: &text {type: string}, kind: *text, apiVersion: *text, envSourceContainerName: *text}
    pollingInterval: &count {type: integer, minimum: 0}
    cooldownPeriod: *count
    minReplicaCount: *count
    maxReplicaCount: {type: integer, minimum: 1}
    triggers:
      type: array
      minItems: 1
      items:
        type: object
        required: [type, metadata]
        properties:
          type: {type: string, enum: [kafka]}
          name: *text
          authenticationRef: {type: object, required: [name], properties: {name: *text, kind: *text}}
          metadata:
            type: object
            required: [consumerGroup, topic]
            oneOf: [{required: [bootstrapServers]}, {required: [bootstrapServersFromEnv]}]
            properties:
              bootstrapServers: *text
              bootstrapServersFromEnv: *text
              consumerGroup: *text
              topic: *text
              lagThreshold: {type: string, pattern: '^[1-9]\d*$'}
              offsetResetPolicy: {type: string, enum: [latest, earliest]}
              partitionLimitation: {type: string, pattern: '^\d+(-\d+)?(,\d+(-\d+)?)*$'}
              version: {type: string, pattern: '^\d+\.\d+\.\d+$'}
              tls: {type: string, enum: [enable, disable]}
              sasl: {type: string, enum: [none, plaintext, scram_sha256, scram_sha512, oauthbearer, gssapi]}
              saslTokenProvider: {type: string, enum: [bearer, aws_msk_iam]}
              awsRegion: *text

keda.sh/v1alpha1/TriggerAuthentication:
  properties:
    secretTargetRef: &references
      type: array
      items:
        type: object
        required: [parameter, name, key]
        properties:
          name: *text
          key: *text
          parameter:
            type: string
            enum: [sasl, username, password, oauthTokenEndpointUri, scopes, oauthExtensions, tls, ca, cert, key, keyPassword]
    configMapTargetRef: *references
    podIdentity: {type: object, required: [provider], properties: {provider: {type: string, enum: [aws]}}}

monitoring.coreos.com/v1/PodMonitor:
  required: [selector]
  properties:
    jobLabel: *text
    selector: {type: object, properties: {matchLabels: {type: object, additionalProperties: *text}}}
    podMetricsEndpoints:
      type: array
      items:
        type: object
        properties: {port: *text, path: *text, interval: *text, honorLabels: {type: boolean}}
