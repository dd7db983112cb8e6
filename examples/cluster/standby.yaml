# For KubeRay: the same app on two Ray clusters. One serves, and the other takes over if that one dies. Build the image
# from the Dockerfile beside this file and put it where your nodes can pull it. Then:
#   kubectl create secret generic raybus --from-literal journal=redis://default:PASSWORD@redis:6379 \
#     --from-literal token=TOKEN
#   kubectl apply --filename examples/cluster/standby.yaml
# Only the cluster that serves accepts connections on port 8470. Give your proxy both addresses as upstreams:
# word-count-a-head-svc:8470 and word-count-b-head-svc:8470, and put the host name that it sends in --allow-host.
apiVersion: v1
kind: List
items:
  - apiVersion: ray.io/v1
    kind: RayJob
    metadata:
      name: word-count-a
    spec: &spec
      entrypoint: raybus serve /home/ray/job.py --standby --host 0.0.0.0 --allow-host word-count.example.com
      shutdownAfterJobFinishes: true
      # A job that has died gets a new cluster, and becomes the next standby.
      backoffLimit: 1000
      rayClusterSpec:
        rayVersion: "2.61.0"
        authOptions: {mode: token}
        headGroupSpec:
          rayStartParams: {}
          template:
            metadata:
              labels: {app: word-count}
            spec:
              affinity:
                podAntiAffinity:
                  requiredDuringSchedulingIgnoredDuringExecution:
                    - labelSelector:
                        matchLabels: {app: word-count}
                      topologyKey: kubernetes.io/hostname
              containers:
                - name: head
                  image: raybus-job:0.1
                  # The head's service gets only the ports that are listed here, so Ray's own are listed too.
                  ports:
                    - {name: gcs-server, containerPort: 6379}
                    - {name: dashboard, containerPort: 8265}
                    - {name: gateway, containerPort: 8470}
                  env:
                    - name: RAYBUS_JOURNAL
                      valueFrom:
                        secretKeyRef: {name: raybus, key: journal}
                    - name: RAYBUS_TOKEN
                      valueFrom:
                        secretKeyRef: {name: raybus, key: token}
                  resources:
                    limits: {cpu: "2", memory: 4Gi}
        workerGroupSpecs:
          - groupName: workers
            replicas: 2
            minReplicas: 2
            maxReplicas: 2
            rayStartParams: {}
            template:
              spec:
                containers:
                  - name: worker
                    image: raybus-job:0.1
                    resources:
                      limits: {cpu: "1", memory: 2Gi}
  - apiVersion: ray.io/v1
    kind: RayJob
    metadata:
      name: word-count-b
    spec: *spec
