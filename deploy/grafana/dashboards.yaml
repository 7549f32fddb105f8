# For compose.yaml.
apiVersion: 1
providers:
  - name: baton
    type: file
    options: {path: /etc/grafana/dashboards}
