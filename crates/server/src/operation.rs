//! One route, described once for the router and for the OpenAPI document.

use axum::http::Method;
use schemars::{JsonSchema, Schema, SchemaGenerator};

/// Gives a type's schema, once there is a generator.
pub(crate) type Describe = fn(&mut SchemaGenerator) -> Schema;

pub(crate) const JSON: &str = "application/json";
pub(crate) const EVENTS: &str = "text/event-stream";
pub(crate) const TAR: &str = "application/x-tar";
pub(crate) const BYTES: &str = "application/octet-stream";

#[derive(Clone, Copy)]
pub(crate) struct Content {
    pub media_type: &'static str,
    /// `None` for plain bytes. For a stream it describes each event.
    pub schema: Option<Describe>,
}

pub(crate) struct Parameter {
    pub name: &'static str,
    pub about: &'static str,
    pub required: bool,
    pub schema: Describe,
}

pub(crate) struct Operation {
    pub method: Method,
    pub path: String,
    pub id: &'static str,
    pub summary: &'static str,
    pub is_public: bool,
    /// A struct whose fields are parameters of the query.
    pub options: Option<Describe>,
    pub parameters: Vec<Parameter>,
    /// The body, and whether it must be there.
    pub body: Option<(Content, bool)>,
    pub status: u16,
    pub replies: Vec<Content>,
}

fn reference<T: JsonSchema>(generator: &mut SchemaGenerator) -> Schema {
    generator.subschema_for::<T>()
}

fn content<T: JsonSchema>(media_type: &'static str) -> Content {
    Content { media_type, schema: Some(reference::<T>) }
}

impl Operation {
    /// An operation that takes nothing and gives 204. `route` is like `GET /health`, and a `~` in it
    /// stands for a sandbox's path.
    pub(crate) fn new(route: &str, id: &'static str, summary: &'static str) -> Self {
        let (method, path) = route.split_once(' ').expect("a route has a method and a path");
        Self {
            method: method.parse().expect("a route's method is valid"),
            path: path.replace('~', "/v1/sandboxes/{name}"),
            id,
            summary,
            is_public: false,
            options: None,
            parameters: Vec::new(),
            body: None,
            status: 204,
            replies: Vec::new(),
        }
    }

    pub(crate) fn public(self) -> Self {
        Self { is_public: true, ..self }
    }

    pub(crate) fn query<T: JsonSchema>(self) -> Self {
        Self { options: Some(T::json_schema), ..self }
    }

    pub(crate) fn optional<T: JsonSchema>(
        mut self,
        name: &'static str,
        about: &'static str,
    ) -> Self {
        self.parameters.push(Parameter { name, about, required: false, schema: reference::<T> });
        self
    }

    pub(crate) fn required(mut self, name: &'static str, about: &'static str) -> Self {
        self.parameters.push(Parameter {
            name,
            about,
            required: true,
            schema: reference::<String>,
        });
        self
    }

    pub(crate) fn takes<T: JsonSchema>(self) -> Self {
        Self { body: Some((content::<T>(JSON), true)), ..self }
    }

    pub(crate) fn may_take<T: JsonSchema>(self) -> Self {
        Self { body: Some((content::<T>(JSON), false)), ..self }
    }

    pub(crate) fn takes_bytes(self, media_type: &'static str) -> Self {
        Self { body: Some((Content { media_type, schema: None }, false)), ..self }
    }

    fn replying(mut self, content: Content) -> Self {
        self.replies.push(content);
        self.status(200)
    }

    pub(crate) fn gives<T: JsonSchema>(self) -> Self {
        self.replying(content::<T>(JSON))
    }

    pub(crate) fn gives_events<T: JsonSchema>(self) -> Self {
        self.replying(content::<T>(EVENTS))
    }

    pub(crate) fn gives_bytes(self, media_type: &'static str) -> Self {
        self.replying(Content { media_type, schema: None })
    }

    pub(crate) fn status(self, status: u16) -> Self {
        Self { status, ..self }
    }

    /// Makes it a WebSocket.
    pub(crate) fn session(self) -> Self {
        let about = "Send no more output while this many bytes are unacknowledged.";
        self.optional::<std::num::NonZeroU64>("window", about).status(101)
    }

    /// The keys that its query may have.
    pub(crate) fn query_keys(&self) -> Vec<String> {
        let options = self.options.map(|describe| describe(&mut SchemaGenerator::default()));
        let fields = options.as_ref().and_then(|own| own.get("properties")?.as_object());
        let own = self.parameters.iter().map(|parameter| parameter.name.to_owned());
        own.chain(fields.into_iter().flat_map(|fields| fields.keys().cloned())).collect()
    }
}
