//! The expression of a projection's computed column. It is text in the spec, and is compiled on first use.

use std::borrow::Cow;
use std::sync::{Arc, OnceLock};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use super::expression::{Expression, Input};

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Formula {
    pub text: String,
    #[serde(skip)]
    compiled: Arc<OnceLock<Result<Expression, String>>>,
}

impl Formula {
    /// The error is a message for the user.
    pub fn expression(&self) -> Result<&Expression, &str> {
        self.compiled.get_or_init(|| Expression::compile(&self.text, false)).as_ref().map_err(String::as_str)
    }

    /// The source columns that the expression reads.
    pub fn inputs(&self) -> impl Iterator<Item = &str> + Clone {
        self.expression().into_iter().flat_map(|expression| &expression.inputs).map(Self::column)
    }

    pub fn column(input: &Input) -> &str {
        let (Input::Name(name) | Input::Column(name) | Input::Parent(name)) = input;
        name
    }
}

impl From<String> for Formula {
    fn from(text: String) -> Self {
        Self { text, compiled: Arc::default() }
    }
}

impl PartialEq for Formula {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl JsonSchema for Formula {
    fn schema_name() -> Cow<'static, str> {
        "Formula".into()
    }

    fn inline_schema() -> bool {
        true
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string"})
    }
}
