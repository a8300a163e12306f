# Two pods of four GPUs each. Apply it with: kubectl apply -f examples/kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None  # gives each pod a name of its own, such as train-0.train
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 10
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 180
      containers:
        - name: train
          image: your-image  # with shardline installed, and the program in its working folder
          env:
            - {name: MASTER_ADDR, value: train-0.train}
            - {name: MASTER_PORT, value: "29500"}
            - {name: SHARDLINE_HUB_PORT, value: "29501"}
            - {name: RANKS_PER_POD, value: "4"}
            - {name: CHECKPOINT, value: /shared/checkpoint}
            - {name: STEPS, value: "100000"}
            - {name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT, value: "170"}
          command:
            - sh
            - -c
            - >-
              exec torchrun --nnodes 2 --node-rank "$JOB_COMPLETION_INDEX" --nproc-per-node "$RANKS_PER_POD"
              --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT"
              examples/resume.py --checkpoint "$CHECKPOINT" --steps "$STEPS"
          resources:
            limits: {nvidia.com/gpu: 4}
          volumeMounts:
            - {name: shared, mountPath: /shared}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shared
          persistentVolumeClaim: {claimName: your-shared-volume}  # must be ReadWriteMany
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
