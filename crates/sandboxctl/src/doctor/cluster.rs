//! The rights of a cluster's login.

use sandbox_driver::kubernetes::KubernetesDriver;
use sandbox_driver::{DriverConfig, Endpoint, ErrorKind, Mode, Result};

use super::problems::{Problem, Severity};

/// What the cluster says that the login may not do. `None` for a URL that is no cluster's.
pub(super) async fn check(url: &str) -> Result<Option<Problem>> {
    let endpoint: Endpoint = url.parse()?;
    if endpoint.scheme() != "kubernetes" {
        return Ok(None);
    }
    let mut options = endpoint.kubernetes_options(&DriverConfig::new(""))?;
    options.mode = Mode::OnDemand;
    let driver = KubernetesDriver::open(options).await?;
    let (kind, message) = match driver.missing_rights().await {
        Ok(missing) if missing.is_empty() => return Ok(None),
        Ok(missing) => {
            let missing = Vec::from_iter(missing.iter().map(ToString::to_string)).join(", ");
            let message =
                format!("in the namespace {}, the login may not: {missing}", driver.namespace());
            (ErrorKind::PermissionDenied, message)
        }
        Err(error) => (error.kind(), error.message().to_owned()),
    };
    let fix =
        "bind the login to the Role of deploy/rbac.yaml, or name its namespace with ?namespace=";
    Ok(Some(Problem::new(Severity::Error, kind, message, fix)))
}
