apiVersion: 1
providers:
  - name: fourstroke
    type: file
    options: { path: /etc/grafana/dashboards }
