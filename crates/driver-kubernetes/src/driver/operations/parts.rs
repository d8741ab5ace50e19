//! What operations work with.

use std::sync::Arc;

use crate::KubernetesOptions;
use crate::cluster::Api;
use crate::driver::observer::Observer;
use crate::driver::probes::Prober;
use crate::driver::records::Records;
use crate::driver::transfer::Commands;

pub(in crate::driver) struct Parts {
    pub api: Arc<Api>,
    pub options: Arc<KubernetesOptions>,
    pub records: Records,
    pub observer: Observer,
    pub commands: Commands,
    pub prober: Arc<Prober>,
}
