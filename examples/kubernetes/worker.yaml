# Build an image that runs the `worker` binary, and create the secret first:
#   kubectl create secret generic orders-rabbitmq --from-file=password
apiVersion: apps/v1
kind: Deployment
metadata:
  name: orders-worker
spec:
  replicas: 2
  selector:
    matchLabels:
      app: orders-worker
  template:
    metadata:
      labels:
        app: orders-worker
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
    spec:
      # The drain takes up to 25 s. A worker gets no traffic, so it needs no preStop pause.
      terminationGracePeriodSeconds: 30
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
      containers:
        - name: worker
          image: orders-worker:0.1.0
          env:
            - name: AMQP_URL
              value: amqp://orders@rabbitmq:5672
            - name: RABBITKIT_PASSWORD_FILE
              value: /run/secrets/rabbitmq/password
            - name: RABBITKIT_CONNECTION_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            # A pod that starts during an outage waits for it to end instead of crashing.
            - name: RABBITKIT_START_TIMEOUT
              value: 10m
            - name: PROBE_ADDRESS
              value: 0.0.0.0:8080
          ports:
            - name: probes
              containerPort: 8080
          # /livez passes during the start, so no startup probe is needed.
          livenessProbe:
            httpGet:
              path: /livez
              port: probes
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet:
              path: /readyz
              port: probes
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests:
              cpu: 100m
              memory: 64Mi
            limits:
              memory: 256Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
          volumeMounts:
            - name: rabbitmq
              mountPath: /run/secrets/rabbitmq
              readOnly: true
      volumes:
        - name: rabbitmq
          secret:
            secretName: orders-rabbitmq
