# An invented chain of bicycle shops, as a Projection Storer would have it.
version: 2
settings:
  systemOfRecords: cycles
  enableSoftDelete: true
  dataSourceAdapter: {type: db2}
projections:
  shops:
    topics:
      ingestion: {name: cycles.shops.ingestion}
    primaryKeys: [SHOP_NO]
    fieldsMapping:
      SHOP_NO: {targetField: SHOP_NO, castFunction: castToInteger}
      TWN: {targetField: TOWN, castFunction: castToString}
      OPENED: {targetField: OPENED, castFunction: castToDate}
  bikes:
    topics:
      ingestion: {name: cycles.bikes.ingestion}
    primaryKeys: [FRAME]
    fieldsMapping:
      FRAME: {targetField: FRAME, castFunction: identity}
      SHOP_REF: {targetField: SHOP_REF, castFunction: castToInteger}
      KIND: {targetField: KIND, castFunction: castToString}
      GEARS: {targetField: GEARS, castFunction: castToInteger}
      MAKER_REF: {targetField: MAKER_REF, castFunction: identity}
  makers:
    topics:
      ingestion: {name: cycles.makers.ingestion}
    primaryKeys: [CODE]
    fieldsMapping:
      CODE: {targetField: CODE, castFunction: identity}
      NAME: {targetField: NAME, castFunction: castToString}
  repairs:
    topics:
      ingestion: {name: cycles.repairs.ingestion}
    primaryKeys: [JOB]
    fieldsMapping:
      JOB: {targetField: JOB, castFunction: identity}
      FRAME_REF: {targetField: FRAME_REF, castFunction: identity}
      COST: {targetField: COST, castFunction: castToFloat}
