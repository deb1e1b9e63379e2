//! Tests that run the real `shardmill` command, and check it against independent answers.

mod cluster_files;
mod cluster_healing;
mod cluster_jobs;
mod cluster_members;
mod cluster_namespace;
mod cluster_operation;
mod embedded_failures;
mod embedded_jobs;
mod file_client;
mod harness;
mod inputs;
mod shuffle_service;
mod stored_formats;
