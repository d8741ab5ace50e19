//! What an operation works with. Each part keeps its state to itself.

use std::sync::Arc;

use super::resources::{Containers, GuestVolumes, PlacedFiles, Signals, Volumes};
use crate::DriverConfig;
use crate::driver::egress::Firewall;
use crate::driver::link::Link;
use crate::driver::observe::Observer;
use crate::driver::probes::Prober;
use crate::driver::records::Records;
use crate::driver::statuses::Statuses;
use crate::driver::transfer::{Copies, GuestCalls, Guests, Images};
use crate::parts::Spawner;

pub(in crate::driver) struct Parts {
    pub config: Arc<DriverConfig>,
    pub link: Arc<Link>,
    pub records: Records,
    pub observer: Arc<Observer>,
    pub prober: Arc<Prober>,
    pub spawner: Spawner,
    pub statuses: Statuses,
    pub copies: Copies,
    pub images: Images,
    pub guest_calls: GuestCalls,
    pub(super) guests: Guests,
    pub(super) firewall: Firewall,
    pub(super) containers: Containers,
    pub(super) files: PlacedFiles,
    pub(super) guest_volumes: GuestVolumes,
    pub(super) signals: Signals,
    pub(super) volumes: Volumes,
}

impl Parts {
    pub(in crate::driver) fn new(
        config: Arc<DriverConfig>,
        link: Arc<Link>,
        records: Records,
        observer: Arc<Observer>,
        prober: Arc<Prober>,
        guests: Guests,
        spawner: Spawner,
    ) -> Self {
        let firewall = Firewall::new(link.clone(), records.clone());
        let copies = Copies::new(
            link.clone(),
            observer.clone(),
            guests.clone(),
            firewall.clone(),
            config.clone(),
        );
        let files = PlacedFiles::new(link.clone(), copies.clone(), config.clone());
        Self {
            statuses: Statuses::new(records.clone(), observer.clone(), prober.clone()),
            images: Images::new(link.clone(), records.clone(), config.clone()),
            guest_calls: GuestCalls::new(
                observer.clone(),
                guests.clone(),
                config.operation_timeout,
            ),
            guests,
            firewall,
            containers: Containers::new(
                link.clone(),
                records.clone(),
                files.clone(),
                config.clone(),
            ),
            guest_volumes: GuestVolumes::new(link.clone(), records.clone(), &config),
            signals: Signals::new(link.clone(), records.clone(), observer.clone()),
            volumes: Volumes::new(link.clone(), records.clone()),
            config,
            link,
            records,
            observer,
            prober,
            spawner,
            copies,
            files,
        }
    }
}
