//! Drafts a pipeline from sample records.
