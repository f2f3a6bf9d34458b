halt: FD_RTVU_E5007
message: column "price"
