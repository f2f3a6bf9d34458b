apiVersion: viewkeeper.dev/v1alpha1
kind: Pipeline
metadata: {name: shop}
spec:
  sources:
    - {name: shop, heartbeatTopic: __debezium-heartbeat.shop, transactionTopic: shop.transaction}
  projections:
    - {name: customer, topic: shop.public.customer, key: [id], columns: [id, name]}
    - {name: orders, topic: shop.public.orders, key: [id]}
  views:
    - name: customer_view
      from: customer
      embed:
        - {as: orders, many: orders, match: {customer_id: id}, fields: [status, total]}
