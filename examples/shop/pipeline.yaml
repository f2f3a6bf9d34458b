# A small invented shop. To see its view without any server:
#
#   viewkeeper preview -f pipeline.yaml --events events.jsonl --view customer_view
apiVersion: viewkeeper.dev/v1alpha1
kind: Pipeline
metadata:
  name: shop
spec:
  projections:
    - {name: customer, topic: shop.public.customer, key: [id]}
    - {name: orders, topic: shop.public.orders, key: [id]}
    - {name: order_line, topic: shop.public.order_line, key: [order_id, product_id]}
    - {name: product, topic: shop.public.product, key: [id], types: {price: decimal}}
  views:
    - name: customer_view
      from: customer
      fields: [name, city]
      embed:
        - as: orders
          many: orders
          match: {customer_id: id}
          fields: [id, status]
          sort: [-id]
        - as: orders.lines
          many: order_line
          match: {order_id: id}
          fields: [quantity]
        - as: orders.lines.product
          one: product
          match: {id: product_id}
          fields: [name, price]
