# The chart's values from which `make manifests` renders shop/. docs/kubernetes.md says how to use the result.
kafka:
  brokers: kafka:9092
mongodb:
  urlSecret: {name: shop-mongodb}
pipeline:
  spec:
    projections:
      - {name: customer, topic: shop.public.customer, key: [id]}
      - {name: invoice, topic: shop.public.invoice, key: [id]}
    views:
      - name: customer_view
        from: customer
        embed:
          - {as: invoices, many: invoice, match: {customer_id: id}}
