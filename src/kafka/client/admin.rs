//! Admin requests for topics and groups, through librdkafka's C interface. The `rdkafka` crate does not expose topic
//! ids, which are needed to tell a recreated topic from the old one. Every function blocks.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{CString, c_char, c_int};
use std::ptr;

use rdkafka::ClientContext;
use rdkafka::bindings as c;
use rdkafka::client::Client;
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::types::{RDKafkaAdminOp, RDKafkaResourceType, RDKafkaRespErr};
use rdkafka::util::cstr_to_owned;

use crate::kafka::Topic;

const TIMEOUT_MS: c_int = super::TIMEOUT.as_millis() as c_int;

/// A librdkafka object, destroyed on drop.
struct Owned<T>(*mut T, unsafe extern "C" fn(*mut T));

impl<T> Owned<T> {
    /// # Safety
    /// `pointer` is null, or the caller owns it and `destroy` is its destructor.
    unsafe fn new(pointer: *mut T, destroy: unsafe extern "C" fn(*mut T), if_null: Code) -> Result<Self, Code> {
        if pointer.is_null() { Err(if_null) } else { Ok(Self(pointer, destroy)) }
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: by the contract of `new`.
        unsafe { (self.1)(self.0) }
    }
}

fn checked(code: RDKafkaRespErr) -> Result<(), Code> {
    if code == RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR { Ok(()) } else { Err(code.into()) }
}

fn text(name: &str) -> Result<CString, Code> {
    CString::new(name).map_err(|_| Code::InvalidArgument)
}

/// Sends one request on a queue of its own and waits for the reply.
fn request(
    client: &Client<impl ClientContext>,
    operation: RDKafkaAdminOp,
    send: impl FnOnce(*mut c::rd_kafka_t, *const c::rd_kafka_AdminOptions_t, *mut c::rd_kafka_queue_t),
) -> Result<Owned<c::rd_kafka_event_t>, Code> {
    let handle = client.native_ptr();
    let mut why = [0 as c_char; 256];
    // SAFETY: `client` outlives the queue and the options, and each object is paired with its own destructor.
    unsafe {
        let queue = Owned::new(c::rd_kafka_queue_new(handle), c::rd_kafka_queue_destroy, Code::Fail)?;
        let options = c::rd_kafka_AdminOptions_new(handle, operation);
        let options = Owned::new(options, c::rd_kafka_AdminOptions_destroy, Code::Fail)?;
        checked(c::rd_kafka_AdminOptions_set_request_timeout(options.0, TIMEOUT_MS, why.as_mut_ptr(), why.len()))?;
        send(handle, options.0, queue.0);
        let reply = c::rd_kafka_queue_poll(queue.0, TIMEOUT_MS + 1000);
        let reply = Owned::new(reply, c::rd_kafka_event_destroy, Code::OperationTimedOut)?;
        checked(c::rd_kafka_event_error(reply.0))?;
        Ok(reply)
    }
}

/// # Safety
/// `list` returns an array that lives for `'a`, and writes its length.
unsafe fn items<'a, T>(list: impl FnOnce(*mut usize) -> *mut *const T) -> &'a [*const T] {
    let mut count = 0;
    let first = list(&mut count);
    // SAFETY: by this function's contract.
    if first.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(first, count) } }
}

/// Each topic's name with its description or error.
pub type Described = Vec<(String, Result<Topic, Code>)>;

pub fn describe(client: &Client<impl ClientContext>, topics: &[String]) -> Result<Described, Code> {
    let names = topics.iter().map(|name| text(name)).collect::<Result<Vec<_>, _>>()?;
    let mut pointers: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
    // SAFETY: the collection copies the names, and all that is read from the reply is copied while it lives.
    unsafe {
        let collection = c::rd_kafka_TopicCollection_of_topic_names(pointers.as_mut_ptr(), pointers.len());
        let collection = Owned::new(collection, c::rd_kafka_TopicCollection_destroy, Code::InvalidArgument)?;
        let reply = request(client, RDKafkaAdminOp::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS, |handle, options, queue| {
            c::rd_kafka_DescribeTopics(handle, collection.0, options, queue)
        })?;
        let result = c::rd_kafka_event_DescribeTopics_result(reply.0);
        let described = items(|count| c::rd_kafka_DescribeTopics_result_topics(result, count)).iter().map(|&topic| {
            let name = cstr_to_owned(c::rd_kafka_TopicDescription_name(topic));
            let error = c::rd_kafka_TopicDescription_error(topic);
            if !error.is_null()
                && let Err(code) = checked(c::rd_kafka_error_code(error))
            {
                return (name, Err(code));
            }
            let id = c::rd_kafka_TopicDescription_topic_id(topic);
            let (high, low) = (c::rd_kafka_Uuid_most_significant_bits(id), c::rd_kafka_Uuid_least_significant_bits(id));
            let partitions = items(|count| c::rd_kafka_TopicDescription_partitions(topic, count)).len() as i32;
            (name, Ok(Topic::new(format!("{high:016x}{low:016x}"), partitions)))
        });
        Ok(described.collect())
    }
}

/// A topic's settings, the broker's defaults included.
pub fn settings(client: &Client<impl ClientContext>, topic: &str) -> Result<BTreeMap<String, String>, Code> {
    let (name, mut settings) = (text(topic)?, BTreeMap::new());
    // SAFETY: librdkafka copies the resource, and the entries are copied while the reply lives.
    unsafe {
        let resource = c::rd_kafka_ConfigResource_new(RDKafkaResourceType::RD_KAFKA_RESOURCE_TOPIC, name.as_ptr());
        let mut resource = Owned::new(resource, c::rd_kafka_ConfigResource_destroy, Code::InvalidArgument)?;
        let reply = request(client, RDKafkaAdminOp::RD_KAFKA_ADMIN_OP_DESCRIBECONFIGS, |handle, options, queue| {
            c::rd_kafka_DescribeConfigs(handle, &mut resource.0, 1, options, queue)
        })?;
        let result = c::rd_kafka_event_DescribeConfigs_result(reply.0);
        for &resource in items(|count| c::rd_kafka_DescribeConfigs_result_resources(result, count)) {
            checked(c::rd_kafka_ConfigResource_error(resource))?;
            for &entry in items(|count| c::rd_kafka_ConfigResource_configs(resource, count)) {
                let value = c::rd_kafka_ConfigEntry_value(entry);
                if !value.is_null() {
                    settings.insert(cstr_to_owned(c::rd_kafka_ConfigEntry_name(entry)), cstr_to_owned(value));
                }
            }
        }
    }
    Ok(settings)
}

/// The client ids of a consumer group's members. A group that cannot be described gives an empty list.
///
/// Avoids `rd_kafka_DescribeConsumerGroups`, which can abort the process when the coordinator's connection breaks.
pub fn members(client: &Client<impl ClientContext>, group: &str) -> Result<Vec<String>, Code> {
    let (name, mut list, mut ids) = (text(group)?, ptr::null(), Vec::new());
    // SAFETY: the list is ours to destroy, its arrays have the lengths that it states, and the ids are copied first.
    unsafe {
        let code = c::rd_kafka_list_groups(client.native_ptr(), name.as_ptr(), &mut list, TIMEOUT_MS);
        // The list can be set even after an error, with the groups of the brokers that did answer.
        let Some(groups) = list.as_ref() else { return checked(code).map(|()| ids) };
        for group in (0..groups.group_cnt).map(|index| &*groups.groups.offset(index as isize)) {
            let members = (0..group.member_cnt).map(|index| (*group.members.offset(index as isize)).client_id);
            ids.extend(members.filter(|id| !id.is_null()).map(|id| cstr_to_owned(id)));
        }
        c::rd_kafka_group_list_destroy(list);
    }
    Ok(ids)
}

/// A broker's answer about one topic. An error comes with the broker's own words.
pub type Verdict = Result<(), (Code, String)>;

/// # Safety
/// The reply that holds `results` is alive.
unsafe fn verdict(results: &[*const c::rd_kafka_topic_result_t]) -> Verdict {
    // SAFETY: by this function's contract.
    results.iter().try_for_each(|&result| unsafe {
        let words = c::rd_kafka_topic_result_error_string(result);
        let explain = |code: Code| (code, if words.is_null() { code.to_string() } else { cstr_to_owned(words) });
        checked(c::rd_kafka_topic_result_error(result)).map_err(explain)
    })
}

pub fn create(
    client: &Client<impl ClientContext>,
    topic: &str,
    partitions: i32,
    replicas: i32,
    settings: &[(&str, &str)],
) -> Result<Verdict, Code> {
    let name = text(topic)?;
    // SAFETY: librdkafka copies the strings and the new topic; the results are read while the reply lives.
    unsafe {
        let new = c::rd_kafka_NewTopic_new(name.as_ptr(), partitions, replicas, ptr::null_mut(), 0);
        let mut new = Owned::new(new, c::rd_kafka_NewTopic_destroy, Code::InvalidArgument)?;
        for (setting, value) in settings {
            checked(c::rd_kafka_NewTopic_set_config(new.0, text(setting)?.as_ptr(), text(value)?.as_ptr()))?;
        }
        let reply = request(client, RDKafkaAdminOp::RD_KAFKA_ADMIN_OP_CREATETOPICS, |handle, options, queue| {
            c::rd_kafka_CreateTopics(handle, &mut new.0, 1, options, queue)
        })?;
        let result = c::rd_kafka_event_CreateTopics_result(reply.0);
        Ok(verdict(items(|count| c::rd_kafka_CreateTopics_result_topics(result, count))))
    }
}

pub fn delete(client: &Client<impl ClientContext>, topic: &str) -> Result<Verdict, Code> {
    let name = text(topic)?;
    // SAFETY: as in `create`.
    unsafe {
        let old = c::rd_kafka_DeleteTopic_new(name.as_ptr());
        let mut old = Owned::new(old, c::rd_kafka_DeleteTopic_destroy, Code::InvalidArgument)?;
        let reply = request(client, RDKafkaAdminOp::RD_KAFKA_ADMIN_OP_DELETETOPICS, |handle, options, queue| {
            c::rd_kafka_DeleteTopics(handle, &mut old.0, 1, options, queue)
        })?;
        let result = c::rd_kafka_event_DeleteTopics_result(reply.0);
        Ok(verdict(items(|count| c::rd_kafka_DeleteTopics_result_topics(result, count))))
    }
}

pub fn add_partitions(client: &Client<impl ClientContext>, topic: &str, partitions: i32) -> Result<Verdict, Code> {
    let name = text(topic)?;
    // SAFETY: as in `create`.
    unsafe {
        let new = c::rd_kafka_NewPartitions_new(name.as_ptr(), partitions as usize, ptr::null_mut(), 0);
        let mut new = Owned::new(new, c::rd_kafka_NewPartitions_destroy, Code::InvalidArgument)?;
        let reply = request(client, RDKafkaAdminOp::RD_KAFKA_ADMIN_OP_CREATEPARTITIONS, |handle, options, queue| {
            c::rd_kafka_CreatePartitions(handle, &mut new.0, 1, options, queue)
        })?;
        let result = c::rd_kafka_event_CreatePartitions_result(reply.0);
        Ok(verdict(items(|count| c::rd_kafka_CreatePartitions_result_topics(result, count))))
    }
}
