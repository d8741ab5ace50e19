//! `sandboxctl` as a user runs it, on the three real runtimes.

mod archives;
mod crashes;
mod ctl;
mod descriptors;
mod doctor;
mod egress;
mod existing;
mod guest;
mod images;
mod interruptions;
mod late_init;
mod memory;
mod obstacles;
mod remaking;
#[path = "../common/schemas.rs"]
mod schemas;
mod server;
mod server_kills;
mod session;
mod setups;
mod spec;
mod stale;
mod streams;
mod tenants;
mod terminal;
mod traces;
mod trees;
mod volumes;
mod witness;
mod wrapped;
mod wrong_egress;

fn main() -> std::process::ExitCode {
    sandbox_driver_testbed::run_live_tests(&[
        ("a_watch_tells_the_truth_while_others_act", |testbed| {
            Box::pin(session::watch_while_others_act(testbed))
        }),
        ("bad_input_is_named_and_leaves_nothing", |testbed| Box::pin(session::bad_input(testbed))),
        ("a_stale_id_changes_nothing", |testbed| Box::pin(stale::ids(testbed))),
        ("a_full_disk_stops_no_sandbox", |testbed| Box::pin(session::full_disk(testbed))),
        ("a_supervisor_restarts_and_serves_metrics", |testbed| {
            Box::pin(session::supervise(testbed))
        }),
        ("every_spec_field_has_its_effect_inside", |testbed| Box::pin(spec::fields(testbed))),
        ("the_images_own_config_applies", |testbed| Box::pin(spec::image_config(testbed))),
        ("run_flags_have_their_effect_inside", |testbed| Box::pin(spec::flags(testbed))),
        ("tables_show_addresses_and_ports", |testbed| Box::pin(spec::ports(testbed))),
        ("a_port_is_free_once_stop_returns", |testbed| Box::pin(spec::ports_after_stop(testbed))),
        ("pulls_log_in_and_show_a_bar_only_on_a_terminal", |testbed| {
            Box::pin(images::pulls(testbed))
        }),
        ("exec_passes_bytes_and_codes_unchanged", |testbed| Box::pin(streams::exec(testbed))),
        ("exec_takes_its_command_along_when_it_ends", |testbed| {
            Box::pin(streams::exec_ends(testbed))
        }),
        ("exec_writes_how_a_command_ended", |testbed| Box::pin(guest::results(testbed))),
        ("exec_passes_a_signal_on_and_its_timeout_outlives_it", |testbed| {
            Box::pin(guest::signals(testbed))
        }),
        ("detached_commands_are_found_by_later_calls", |testbed| {
            Box::pin(guest::detached(testbed))
        }),
        ("forward_serves_a_port_and_cp_acts_as_a_user", |testbed| {
            Box::pin(guest::ports_and_copies(testbed))
        }),
        ("ten_thousand_commands_leave_nothing", |testbed| Box::pin(guest::ten_thousand(testbed))),
        ("the_guests_volume_goes_with_the_last_sandbox", |testbed| {
            Box::pin(guest::volume(testbed))
        }),
        ("a_first_packet_is_blocked", |testbed| Box::pin(egress::first_packet(testbed))),
        ("egress_rules_come_and_go_with_their_sandbox", |testbed| {
            Box::pin(egress::rule_set(testbed))
        }),
        ("containerd::lost_egress_rules_come_back_while_the_daemon_is_down", |testbed| {
            Box::pin(egress::restored_without_daemon(testbed))
        }),
        ("docker::wrong_egress_rules_are_caught", |testbed| {
            Box::pin(wrong_egress::are_caught(testbed))
        }),
        ("tenants_are_labelled_measured_and_expired", |testbed| {
            Box::pin(tenants::commands(testbed))
        }),
        ("the_runtimes_stats_agree_with_the_cgroups", |testbed| {
            Box::pin(tenants::stats_from_the_runtime(testbed))
        }),
        ("a_first_port_that_is_taken_is_chosen_again", |testbed| {
            Box::pin(tenants::first_port_taken(testbed))
        }),
        ("a_killed_snapshot_leaves_it_running_and_no_secret", |testbed| {
            Box::pin(tenants::killed_snapshots(testbed))
        }),
        ("a_terminal_is_raw_resized_and_restored", |testbed| Box::pin(terminal::exec(testbed))),
        ("podman::a_resize_does_not_wait_for_conmon", |testbed| {
            Box::pin(terminal::late_conmon(testbed))
        }),
        ("logs_keep_the_streams_apart", |testbed| Box::pin(streams::logs(testbed))),
        ("a_torn_log_record_costs_no_other_line", |testbed| Box::pin(streams::torn_log(testbed))),
        ("cp_has_dockers_habits", |testbed| Box::pin(streams::cp(testbed))),
        ("cp_takes_archives_as_tar_writes_them", |testbed| Box::pin(archives::copies(testbed))),
        ("generated_trees_come_back_unchanged", |testbed| Box::pin(trees::round_trips(testbed))),
        ("load_takes_images_as_people_have_them", |testbed| Box::pin(archives::loads(testbed))),
        ("logins_are_read_as_docker_reads_them", |testbed| Box::pin(images::logins(testbed))),
        ("containerd::mirrors_and_nerdctls_networks_are_found", |testbed| {
            Box::pin(images::containerds_settings(testbed))
        }),
        ("containerd::an_id_is_found_in_a_long_list_of_images", |testbed| {
            Box::pin(images::long_list(testbed))
        }),
        ("an_images_volume_lasts_as_long_as_its_sandbox", |testbed| {
            Box::pin(volumes::of_images(testbed))
        }),
        ("docker::a_nameless_volume_is_reached_and_kept", |testbed| {
            Box::pin(volumes::nameless(testbed))
        }),
        ("podman::a_nameless_volume_is_reached_and_kept", |testbed| {
            Box::pin(volumes::nameless(testbed))
        }),
        ("a_wrapper_for_release_0_1_keeps_working", |testbed| {
            Box::pin(wrapped::keeps_working(testbed))
        }),
        ("containerd::a_volumes_data_leaves_a_container_of_release_0_1", |testbed| {
            Box::pin(wrapped::data_is_moved(testbed))
        }),
        ("a_gibibyte_streams_in_constant_memory", |testbed| Box::pin(memory::streaming(testbed))),
        ("the_doctor_and_detection_find_the_runtime", |testbed| Box::pin(doctor::finds(testbed))),
        ("an_interrupted_suite_leaves_no_trace", |testbed| {
            Box::pin(traces::interrupted_suite(testbed))
        }),
        ("the_safe_mode_touches_only_its_own", |testbed| Box::pin(existing::safe_mode(testbed))),
        ("few_descriptors_cost_only_the_witness", |testbed| {
            Box::pin(descriptors::too_few(testbed))
        }),
        ("containerd::sandboxctl_raises_its_own_limit_on_descriptors", |testbed| {
            Box::pin(descriptors::raised(testbed))
        }),
        ("sigkills_of_the_driver_lose_nothing", |testbed| Box::pin(crashes::sigkills(testbed))),
        ("a_whole_call_leaves_nothing", |testbed| Box::pin(interruptions::whole_calls(testbed))),
        ("a_killed_caller_leaves_nothing", |testbed| {
            Box::pin(interruptions::killed_callers(testbed))
        }),
        ("containerd::a_late_runc_init_leaves_nothing", |testbed| {
            Box::pin(late_init::leaves_nothing(testbed))
        }),
        ("a_killed_exec_blocks_no_later_call", |testbed| {
            Box::pin(interruptions::killed_execs(testbed))
        }),
        ("gc_spares_a_create_in_flight", |testbed| {
            Box::pin(interruptions::gc_beside_create(testbed))
        }),
        ("files_outlast_each_death_of_the_monitor", |testbed| {
            Box::pin(remaking::lost_monitors(testbed))
        }),
        ("an_image_id_outlasts_its_tag", |testbed| Box::pin(remaking::moved_tag(testbed))),
        ("an_images_health_check_is_off", |testbed| Box::pin(setups::health_check(testbed))),
        ("an_unknown_default_runtime_is_noticed", |testbed| {
            Box::pin(setups::default_runtime(testbed))
        }),
        ("a_user_is_served_or_refused_at_once", |testbed| Box::pin(setups::without_root(testbed))),
        ("an_adopted_sandbox_keeps_its_files", |testbed| Box::pin(obstacles::lost_files(testbed))),
        ("a_missing_device_ends_nothing", |testbed| Box::pin(obstacles::missing_device(testbed))),
        ("hints_name_the_cause", |testbed| Box::pin(obstacles::hints(testbed))),
        ("a_stuck_removal_has_a_remedy", |testbed| Box::pin(obstacles::stuck_removal(testbed))),
        ("explain_names_who_killed_it", |testbed| Box::pin(witness::sender(testbed))),
        ("an_old_kernel_has_a_wait_status", |testbed| Box::pin(witness::old_kernel(testbed))),
        ("a_stopped_watcher_blames_no_oom_kill", |testbed| {
            Box::pin(witness::stopped_watcher(testbed))
        }),
        ("containerd::served_exec", |testbed| Box::pin(server::unchanged(testbed, streams::exec))),
        ("containerd::served_exec_ends", |testbed| {
            Box::pin(server::unchanged(testbed, streams::exec_ends))
        }),
        ("containerd::served_logs", |testbed| Box::pin(server::unchanged(testbed, streams::logs))),
        ("containerd::served_cp", |testbed| Box::pin(server::unchanged(testbed, streams::cp))),
        ("containerd::served_results", |testbed| {
            Box::pin(server::unchanged(testbed, guest::results))
        }),
        ("containerd::served_detached_commands", |testbed| {
            Box::pin(server::unchanged(testbed, guest::detached))
        }),
        ("containerd::served_forward", |testbed| {
            Box::pin(server::unchanged(testbed, guest::ports_and_copies))
        }),
        ("containerd::served_terminal", |testbed| {
            Box::pin(server::unchanged(testbed, terminal::exec))
        }),
        ("containerd::served_load", |testbed| {
            Box::pin(server::unchanged(testbed, archives::loads))
        }),
        ("containerd::served_if_id", |testbed| Box::pin(server::unchanged(testbed, stale::ids))),
        ("containerd::a_servers_streams_take_constant_memory", |testbed| {
            Box::pin(server::memory(testbed))
        }),
        ("a_server_keeps_callers_from_others_volumes", |testbed| {
            Box::pin(server::volumes(testbed))
        }),
        ("docker::a_fault_program_in_python_runs_the_suite", |testbed| {
            Box::pin(server::fault_program(testbed))
        }),
        ("containerd::a_killed_server_loses_nothing", |testbed| {
            Box::pin(server_kills::each_call(testbed))
        }),
    ])
}
