//! Reads topics' `max.message.bytes` for the gateway, through librdkafka's C interface. The `rdkafka` crate can ask
//! only through its own admin client, to which it never gives an OAuth token.
#![allow(unsafe_code)]

use std::ffi::{CString, c_int};
use std::ptr;
use std::time::Duration;

use rdkafka::client::Client;
use rdkafka::types::{RDKafkaAdminOp, RDKafkaResourceType};
use rdkafka::util::cstr_to_owned;
use rdkafka::{ClientContext, bindings as c};

/// Blocks. A topic is left out if Kafka gives no limit for it, as when the account lacks the DescribeConfigs ACL.
pub fn fetch<C: ClientContext>(client: &Client<C>, topics: &[String], timeout: Duration) -> Vec<(String, usize)> {
    let names: Vec<_> = topics.iter().filter_map(|topic| CString::new(topic.as_str()).ok()).collect();
    let (handle, timeout) = (client.native_ptr(), timeout.as_millis() as c_int);
    // SAFETY: librdkafka copies the names, the resources and the options. Each object is destroyed once, after its last
    // use and while `client` lives.
    unsafe {
        let topic = RDKafkaResourceType::RD_KAFKA_RESOURCE_TOPIC;
        let resources = names.iter().map(|name| c::rd_kafka_ConfigResource_new(topic, name.as_ptr()));
        let mut resources: Vec<_> = resources.filter(|resource| !resource.is_null()).collect();
        if resources.is_empty() {
            return Vec::new();
        }
        let queue = c::rd_kafka_queue_new(handle);
        let options = c::rd_kafka_AdminOptions_new(handle, RDKafkaAdminOp::RD_KAFKA_ADMIN_OP_DESCRIBECONFIGS);
        c::rd_kafka_AdminOptions_set_request_timeout(options, timeout, ptr::null_mut(), 0);
        c::rd_kafka_DescribeConfigs(handle, resources.as_mut_ptr(), resources.len(), options, queue);
        let reply = c::rd_kafka_queue_poll(queue, timeout + 1000);
        let mut limits = Vec::new();
        if !reply.is_null() {
            limits = read(reply);
            c::rd_kafka_event_destroy(reply);
        }
        c::rd_kafka_ConfigResource_destroy_array(resources.as_mut_ptr(), resources.len());
        c::rd_kafka_AdminOptions_destroy(options);
        c::rd_kafka_queue_destroy(queue);
        limits
    }
}

/// # Safety
/// `reply` is a live event.
unsafe fn read(reply: *mut c::rd_kafka_event_t) -> Vec<(String, usize)> {
    let (mut limits, mut topics, mut settings) = (Vec::new(), 0, 0);
    // SAFETY: each array has the length that came with it, and belongs to the reply.
    unsafe {
        let result = c::rd_kafka_event_DescribeConfigs_result(reply);
        if result.is_null() {
            return limits;
        }
        let resources = c::rd_kafka_DescribeConfigs_result_resources(result, &mut topics);
        for resource in (0..topics).map(|at| *resources.add(at)) {
            let entries = c::rd_kafka_ConfigResource_configs(resource, &mut settings);
            for entry in (0..settings).map(|at| *entries.add(at)) {
                let value = c::rd_kafka_ConfigEntry_value(entry);
                if !value.is_null()
                    && cstr_to_owned(c::rd_kafka_ConfigEntry_name(entry)) == "max.message.bytes"
                    && let Ok(limit) = cstr_to_owned(value).parse()
                {
                    limits.push((cstr_to_owned(c::rd_kafka_ConfigResource_name(resource)), limit));
                }
            }
        }
    }
    limits
}
