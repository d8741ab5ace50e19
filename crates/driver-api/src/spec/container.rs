//! One workload container.

use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ByteSize, Cpus, Device, Env, File, Mount, Probe, Seccomp, Tmpfs};
use crate::Signal;
use crate::written::{is_default, span};

/// Hands the optional fields of a container to a macro. A flat spec file has them too, and serde
/// cannot refuse the unknown keys of a flattened struct, so both types are made from this list.
///
/// A profile turns the `switches` on, so for them a `false` that was given differs from none.
macro_rules! with_container_fields {
    ($define:ident) => {
        $define! {
            switches {
                /// Run the command under an init process that forwards signals and reaps children.
                init,
                /// Make the root file system read-only.
                read_only,
                /// Keep setuid programs and file capabilities from raising privileges.
                no_new_privileges,
                /// Keep it from making user namespaces, whatever the runtime's own filter allows.
                no_user_namespaces,
            }
            /// Takes the place of the image's entrypoint, and of its command too.
            entrypoint: Option<Vec<String>>,
            /// Takes the place of the image's command.
            command: Option<Vec<String>>,
            /// Added to the image's environment.
            env: Env,
            /// Files of `KEY=value` lines. The driver reads them once, into `env`, which wins.
            env_files: Vec<PathBuf>,
            /// `USER[:GROUP]`, by name or number. The default is the image's.
            user: Option<String>,
            /// The absolute working directory, made if it is missing. The default is the image's.
            workdir: Option<String>,
            /// Give the command a terminal. Its two output streams are then one.
            tty: bool,
            /// The signal that asks it to end. The default is the image's, or SIGTERM.
            stop_signal: Option<Signal>,
            /// How long it gets after that, unless the call says. The default is 10 s.
            #[serde(with = "span")]
            #[schemars(with = "Option<String>")]
            stop_grace: Option<Duration>,
            /// Named volumes and bind mounts.
            volumes: Vec<Mount>,
            /// File systems in memory, empty at each start.
            tmpfs: Vec<Tmpfs>,
            /// Files and secrets that are in place before the first start.
            files: Vec<File>,
            /// The memory limit, with no swap on top.
            memory: Option<ByteSize>,
            /// The limit on CPU time.
            cpus: Option<Cpus>,
            /// The limit on processes and threads.
            pids: Option<u32>,
            /// About how much of its output is kept on disk. The default is 100 MiB.
            log_size: Option<ByteSize>,
            /// Linux capabilities on top of the default set, such as `NET_RAW` or `ALL`.
            cap_add: Vec<String>,
            /// Linux capabilities taken from the default set, or `ALL`.
            cap_drop: Vec<String>,
            /// Give it every capability and device, and no seccomp or AppArmor confinement.
            privileged: bool,
            /// Takes the place of the default seccomp filter.
            seccomp: Option<Seccomp>,
            /// The name of a loaded AppArmor profile, or `unconfined`.
            apparmor: Option<String>,
            /// Devices of the host.
            devices: Vec<Device>,
            /// The sandbox is not ready until this passes.
            readiness: Option<Probe>,
            /// The sandbox is degraded while this fails.
            liveness: Option<Probe>,
        }
    };
}
pub(super) use with_container_fields;

macro_rules! define {
    (
        switches { $(#[doc = $doc:literal] $switch:ident,)+ }
        $(#[doc = $field_doc:literal] $(#[serde($($serde:tt)+)] #[schemars($($schemars:tt)+)])? $field:ident: $type:ty,)+
    ) => {
        /// One workload container.
        #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(from = "Written", into = "Written")]
        #[non_exhaustive]
        pub struct ContainerSpec {
            /// Its name within the sandbox. The default is `main`.
            pub name: String,
            /// Its image.
            pub image: String,
            $(#[doc = $field_doc] pub $field: $type,)+
            $(#[doc = $doc] pub $switch: bool,)+
            pub(super) switched_off: SwitchedOff,
        }

        /// The switches that were set to `false`, and not merely left so.
        #[derive(Clone, Copy, Debug, Default, Eq)]
        pub(super) struct SwitchedOff {
            $(pub $switch: bool,)+
        }

        /// One workload container.
        #[derive(Serialize, Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields, rename = "ContainerSpec")]
        struct Written {
            /// Its name within the sandbox. The default is `main`.
            #[serde(default = "ContainerSpec::default_name")]
            name: String,
            /// Its image.
            image: String,
            $(
                #[doc = $field_doc]
                $(#[serde($($serde)+)] #[schemars($($schemars)+)])?
                #[serde(default, skip_serializing_if = "is_default")]
                $field: $type,
            )+
            $(#[doc = $doc] #[serde(skip_serializing_if = "is_default")] $switch: Option<bool>,)+
        }

        impl From<Written> for ContainerSpec {
            fn from(Written { name, image, $($field,)+ $($switch,)+ }: Written) -> Self {
                let mut spec = Self { name, $($field,)+ ..Self::new(image) };
                $(spec = $switch.into_iter().fold(spec, Self::$switch);)+
                spec
            }
        }

        impl From<ContainerSpec> for Written {
            fn from(spec: ContainerSpec) -> Self {
                Self {
                    name: spec.name,
                    image: spec.image,
                    $($field: spec.$field,)+
                    $($switch: (spec.$switch || spec.switched_off.$switch).then_some(spec.$switch),)+
                }
            }
        }

        impl ContainerSpec {
            /// A container named `main` that runs the image's own command.
            pub fn new(image: impl Into<String>) -> Self {
                Self {
                    name: Self::default_name(),
                    image: image.into(),
                    $($field: Default::default(),)+
                    $($switch: false,)+
                    switched_off: SwitchedOff::default(),
                }
            }

            /// The names of the optional fields that are set, for a driver to refuse by name.
            pub fn fields_in_use(&self) -> impl Iterator<Item = &'static str> + use<> {
                [
                    $((!is_default(&self.$field)).then_some(stringify!($field)),)+
                    $(self.$switch.then_some(stringify!($switch)),)+
                ]
                .into_iter()
                .flatten()
            }

            /// The same with each switch set to what it is, so that no profile changes it. For
            /// drivers that store a spec in a form of their own.
            #[must_use]
            pub fn with_switches_set(mut self) -> Self {
                $(self.switched_off.$switch = !self.$switch;)+
                self
            }

            /// A switch that was set to `false`, if any was.
            pub(super) fn switch_set_off(&self) -> Option<&'static str> {
                [$(self.switched_off.$switch.then_some(stringify!($switch)),)+].into_iter().flatten().next()
            }

            $(
                #[doc = concat!("Sets [`", stringify!($switch), "`](field@Self::", stringify!($switch), "). No profile overrides that.")]
                #[must_use]
                pub fn $switch(mut self, $switch: bool) -> Self {
                    (self.$switch, self.switched_off.$switch) = ($switch, !$switch);
                    self
                }
            )+
        }
    };
}
with_container_fields!(define);

/// Two specs with the same values are equal, however they came by them.
impl PartialEq for SwitchedOff {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl JsonSchema for ContainerSpec {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        Written::schema_name()
    }

    fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
        Written::json_schema(generator)
    }
}

impl ContainerSpec {
    fn default_name() -> String {
        "main".to_owned()
    }

    /// Sets [`entrypoint`](field@Self::entrypoint).
    #[must_use]
    pub fn entrypoint(mut self, words: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.entrypoint = Some(words.into_iter().map(Into::into).collect());
        self
    }

    /// Sets [`command`](field@Self::command).
    #[must_use]
    pub fn command(mut self, words: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.command = Some(words.into_iter().map(Into::into).collect());
        self
    }

    /// Adds an environment variable.
    #[must_use]
    pub fn env(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.insert(key.into(), value.into());
        self
    }

    setter!(name: impl Into<String>);
    adder!(env_file => env_files: impl Into<PathBuf>);
    setter!(user: Option<impl Into<String>>);
    setter!(workdir: Option<impl Into<String>>);
    setter!(tty: bool);
    setter!(stop_signal: Option<Signal>);
    setter!(stop_grace: Option<Duration>);
    adder!(volume => volumes: Mount);
    adder!(tmpfs => tmpfs: Tmpfs);
    adder!(file => files: File);
    setter!(memory: Option<ByteSize>);
    setter!(cpus: Option<Cpus>);
    setter!(pids: Option<u32>);
    setter!(log_size: Option<ByteSize>);
    adder!(cap_add => cap_add: impl Into<String>);
    adder!(cap_drop => cap_drop: impl Into<String>);
    setter!(privileged: bool);
    setter!(seccomp: Option<Seccomp>);
    setter!(apparmor: Option<impl Into<String>>);
    adder!(device => devices: Device);
    setter!(readiness: Option<Probe>);
    setter!(liveness: Option<Probe>);
}
