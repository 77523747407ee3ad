# A job with two workers of two ranks each, one spare server and the scheduler.
# It has never run on Kubernetes. docs/reference/untested.md says what has been checked.
#
#   kubectl create secret generic byteps-token --from-literal=token="$(openssl rand -hex 32)"
#   kubectl apply -f example/kubernetes/job.yaml
#
# Replace the image with one that has byteps_like and your script.
apiVersion: v1
kind: ConfigMap
metadata:
  name: byteps-job
data:
  DMLC_NUM_WORKER: "2" # Must equal the completions and the parallelism of the workers' Job.
  DMLC_NUM_SERVER: "1" # The same for the servers' Job.
  DMLC_PS_ROOT_URI: byteps-scheduler
  DMLC_PS_ROOT_PORT: "9000"
  DMLC_USE_KUBERNETES: "1"
  BYTEPS_GRACE_PERIOD: "30" # Seconds to save a checkpoint. Raise terminationGracePeriodSeconds with it.
---
apiVersion: v1
kind: Service
metadata:
  name: byteps-scheduler
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app: byteps, role: scheduler }
  ports:
    - port: 9000
---
apiVersion: batch/v1
kind: Job
metadata:
  name: byteps-scheduler
spec:
  backoffLimit: 0
  template:
    metadata:
      labels: { app: byteps, role: scheduler }
    spec:
      restartPolicy: Never
      containers:
        - name: scheduler
          image: your-image
          command: [bpslaunch]
          envFrom:
            - configMapRef: { name: byteps-job }
          env:
            - { name: DMLC_ROLE, value: scheduler }
            - name: BYTEPS_JOB_TOKEN
              valueFrom:
                secretKeyRef: { name: byteps-token, key: token }
---
apiVersion: batch/v1
kind: Job
metadata:
  name: byteps-server
spec:
  completions: 1
  parallelism: 1
  backoffLimit: 3 # A new server takes a lost one's place.
  template:
    metadata:
      labels: { app: byteps, role: server }
    spec:
      restartPolicy: Never
      affinity:
        podAntiAffinity: # A server helps only with a link of its own.
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: { app: byteps }
                matchExpressions:
                  - { key: role, operator: In, values: [worker, server] }
      containers:
        - name: server
          image: your-image
          command: [bpslaunch]
          resources:
            requests: { cpu: "4" }
          envFrom:
            - configMapRef: { name: byteps-job }
          env:
            - { name: DMLC_ROLE, value: server }
            - name: BYTEPS_JOB_TOKEN
              valueFrom:
                secretKeyRef: { name: byteps-token, key: token }
---
apiVersion: batch/v1
kind: Job
metadata:
  name: byteps-worker
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    metadata:
      labels: { app: byteps, role: worker }
    spec:
      restartPolicy: Never
      containers:
        - name: worker
          image: your-image
          command: [bpslaunch]
          args: [python, example/pytorch/train_digits.py]
          resources:
            requests: { cpu: "4" } # For GPUs, add limits: { nvidia.com/gpu: 2 }.
          envFrom:
            - configMapRef: { name: byteps-job }
          env:
            - { name: DMLC_ROLE, value: worker }
            - { name: BYTEPS_LOCAL_SIZE, value: "2" }
            - name: DMLC_WORKER_ID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: BYTEPS_JOB_TOKEN
              valueFrom:
                secretKeyRef: { name: byteps-token, key: token }
