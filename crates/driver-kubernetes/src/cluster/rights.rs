//! What the driver's login must be allowed, all within its namespace.

use std::fmt;

use futures::future::try_join_all;
use http::Method;
use sandbox_driver_api::Result;
use serde_json::{Value, json};

use super::api::Api;
use super::call::Call;

/// One verb on one resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Right {
    /// The API group, which is empty for the core one.
    pub group: &'static str,
    /// The resource, or `RESOURCE/SUBRESOURCE`.
    pub resource: &'static str,
    /// The verb.
    pub verb: &'static str,
}

impl fmt::Display for Right {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.verb, self.resource)
    }
}

macro_rules! rights {
    ($($group:literal $resource:literal: $($verb:literal),+;)+) => {
        &[$($(Right { group: $group, resource: $resource, verb: $verb },)+)+]
    };
}

/// Every right that the driver uses.
pub const RIGHTS: &[Right] = rights! {
    "" "configmaps": "get", "list", "watch", "create", "update", "delete";
    "" "secrets": "get", "create", "update", "delete";
    "" "pods": "get", "list", "watch", "create", "patch", "delete";
    // A WebSocket begins with a GET, and later releases of Kubernetes ask for `create` as well.
    "" "pods/exec": "get", "create";
    "" "pods/log": "get";
    "" "persistentvolumeclaims": "get", "create", "delete";
    "" "events": "list";
    "networking.k8s.io" "networkpolicies": "create", "delete";
};

impl Api {
    pub(crate) async fn missing_rights(&self) -> Result<Vec<Right>> {
        let ask = async |right: &Right| {
            let (resource, subresource) =
                right.resource.split_once('/').unwrap_or((right.resource, ""));
            let review = json!({"spec": {"resourceAttributes": {
                "namespace": self.namespace,
                "group": right.group,
                "resource": resource,
                "subresource": subresource,
                "verb": right.verb,
            }}});
            let path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews".to_owned();
            let call = Call::new(Method::POST, path, "create selfsubjectaccessreviews".to_owned());
            let answer: Value = self.json(call.body(&review)).await?;
            Result::<_>::Ok((answer["status"]["allowed"] != true).then_some(*right))
        };
        let asked: Vec<_> = RIGHTS.iter().map(ask).collect();
        Ok(try_join_all(asked).await?.into_iter().flatten().collect())
    }
}
