SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
CREATE SCHEMA surefoot;
CREATE FUNCTION surefoot.claim_new_key(lock_id bigint, idle_limit text, a_tenant text, a_principal text, a_use_case text, a_key bytea) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
BEGIN
    RAISE 'This release of Surefoot is too old to claim a key.' USING ERRCODE = '55P03';
END
$$;
CREATE FUNCTION surefoot.record_key(a_tenant text, a_principal text, a_use_case text, a_key bytea, a_hash bytea, a_owner text, a_status integer, a_response bytea, a_object text, a_now bigint, ttl bigint, lease bigint, idle_limit text) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
BEGIN
    IF pg_current_xact_id_if_assigned() IS NULL OR current_setting('transaction_read_only') = 'on'
    THEN
        RETURN NULL;
    END IF;
    idle_limit := set_config('idle_in_transaction_session_timeout', idle_limit, true);
    INSERT INTO surefoot.idempotency_keys AS k VALUES (
        a_tenant, a_principal, a_use_case, a_key, a_hash, 'done', a_owner, a_now + lease,
        a_status, a_response, a_object, a_now, a_now + ttl
    ) ON CONFLICT ON CONSTRAINT idempotency_scope DO UPDATE SET
        lease_until = CASE WHEN k.status IS NULL THEN excluded.lease_until END,
        status = coalesce(k.status, excluded.status),
        response = coalesce(k.response, excluded.response),
        response_object = coalesce(k.response_object, excluded.response_object)
    WHERE k.owner = excluded.owner;
    RETURN FOUND;
END
$$;
CREATE FUNCTION surefoot.refuse_old_claim() RETURNS trigger
    LANGUAGE plpgsql
    AS $$
BEGIN
    RAISE 'This release of Surefoot is too old to claim a key.' USING ERRCODE = '55P03';
END
$$;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE public.notes (
    id integer NOT NULL,
    title character varying NOT NULL
);
CREATE SEQUENCE public.notes_id_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.notes_id_seq OWNED BY public.notes.id;
CREATE TABLE surefoot.aliases (
    kind text NOT NULL,
    name text NOT NULL,
    stored_as text NOT NULL
);
CREATE TABLE surefoot.claims (
    key_digest bytea NOT NULL,
    tenant text NOT NULL COLLATE pg_catalog."C",
    principal text NOT NULL COLLATE pg_catalog."C",
    use_case text NOT NULL COLLATE pg_catalog."C",
    request_hash bytea NOT NULL,
    owner text NOT NULL,
    may_rerun integer NOT NULL,
    committed integer NOT NULL,
    has_lock integer NOT NULL,
    created_at bigint NOT NULL,
    expires_at bigint NOT NULL
);
CREATE UNLOGGED TABLE surefoot.counters (
    name text NOT NULL COLLATE pg_catalog."C",
    hits bigint NOT NULL,
    expires_at bigint NOT NULL
)
WITH (fillfactor='70');
CREATE TABLE surefoot.durable_counters (
    name text NOT NULL COLLATE pg_catalog."C",
    hits bigint NOT NULL,
    expires_at bigint NOT NULL
)
WITH (fillfactor='70');
CREATE TABLE surefoot.heartbeats (
    owner text NOT NULL,
    alive_until bigint NOT NULL
);
CREATE TABLE surefoot.idempotency_keys (
    tenant text NOT NULL COLLATE pg_catalog."C",
    principal text NOT NULL COLLATE pg_catalog."C",
    use_case text NOT NULL COLLATE pg_catalog."C",
    key_digest bytea NOT NULL,
    request_hash bytea NOT NULL,
    state text NOT NULL,
    owner text,
    lease_until bigint,
    status integer,
    response bytea,
    response_object text,
    created_at bigint NOT NULL,
    expires_at bigint NOT NULL
);
ALTER TABLE ONLY surefoot.idempotency_keys ALTER COLUMN response SET STORAGE EXTERNAL;
CREATE TABLE surefoot.operation_events (
    operation text NOT NULL,
    number bigint NOT NULL,
    name text NOT NULL,
    content bytea NOT NULL,
    sent_at bigint NOT NULL
);
CREATE TABLE surefoot.operation_parts (
    operation text NOT NULL,
    number bigint NOT NULL,
    content bytea NOT NULL
);
ALTER TABLE ONLY surefoot.operation_parts ALTER COLUMN content SET STORAGE EXTERNAL;
CREATE TABLE surefoot.operation_signals (
    operation text NOT NULL,
    cancel bigint DEFAULT 0 NOT NULL,
    done bigint,
    total bigint,
    expires_at bigint NOT NULL
);
CREATE TABLE surefoot.operation_steps (
    operation text NOT NULL,
    number bigint NOT NULL,
    content bytea NOT NULL
);
CREATE TABLE surefoot.operations (
    id text NOT NULL,
    name text NOT NULL,
    tenant text NOT NULL,
    principal text NOT NULL,
    status text NOT NULL,
    input bytea,
    items bigint,
    outcome bytea,
    attempts bigint DEFAULT 0 NOT NULL,
    worker text,
    lease_until bigint,
    due_at bigint,
    created_at bigint NOT NULL,
    expires_at bigint,
    wake_at bigint,
    awaited_until bigint,
    slot bigint,
    runs bigint DEFAULT 0 NOT NULL,
    begun bigint DEFAULT 0 NOT NULL,
    cancellable bigint DEFAULT 1 NOT NULL,
    cancel bigint DEFAULT 0 NOT NULL,
    claimed_at bigint,
    began_at bigint,
    wakeups bigint DEFAULT 0 NOT NULL,
    kept_input bytea,
    unique_key text,
    parent text,
    parent_step text,
    place bigint,
    is_reported bigint,
    retried_as text
);
CREATE TABLE surefoot.schedules (
    name text NOT NULL,
    line text NOT NULL,
    zone text NOT NULL,
    fired_until bigint NOT NULL
);
CREATE TABLE surefoot.secret (
    id integer NOT NULL,
    root bytea NOT NULL,
    sealed boolean NOT NULL,
    CONSTRAINT secret_id_check CHECK ((id = 1))
);
CREATE TABLE surefoot.version (
    number integer NOT NULL
);
CREATE TABLE surefoot.workers (
    id text NOT NULL,
    renewed_at bigint NOT NULL,
    has_lock integer NOT NULL,
    issued bigint NOT NULL,
    live text NOT NULL
)
WITH (fillfactor='50');
ALTER TABLE ONLY public.notes ALTER COLUMN id SET DEFAULT nextval('public.notes_id_seq'::regclass);
INSERT INTO public.notes VALUES (1, 'crème');
INSERT INTO public.notes VALUES (2, 'b');
INSERT INTO public.notes VALUES (3, 'c');
INSERT INTO public.notes VALUES (4, 'd');
INSERT INTO public.notes VALUES (5, 'e');
INSERT INTO public.notes VALUES (6, 'f');
INSERT INTO public.notes VALUES (7, 'i');
INSERT INTO public.notes VALUES (8, 'j');
INSERT INTO public.notes VALUES (9, 'g');
INSERT INTO public.notes VALUES (10, 'h');
INSERT INTO public.notes VALUES (11, 'paused');
INSERT INTO surefoot.aliases VALUES ('realm', 'current_user', '');
INSERT INTO surefoot.aliases VALUES ('realm', 'account_user', 'account_user');
INSERT INTO surefoot.aliases VALUES ('route', 'POST /v1/accounts/{}/notes', 'POST /v1/accounts/{id}/notes');
INSERT INTO surefoot.claims VALUES ('\xc8a811528b76bca11b273f86405718326517183109fa2b185871f291ded627c7', '103e344b96b8db170ff18d4596597cfd', 'a1769b43835e7eb804f53ce8d2221ab2', 'POST /v1/notes', '\x9a3c36bfd1c88d5c54d63261c27fa8eea912313a11d5d304435ee570f70b9fba', '16ce6dab6df84ab:2', 1, 0, 1, 1798947301090, 1799033701090);
INSERT INTO surefoot.claims VALUES ('\xd775f717128ad28601c9442058c96c049560593d4585a388d37faf730bac0d6b', '103e344b96b8db170ff18d4596597cfd', 'a1769b43835e7eb804f53ce8d2221ab2', 'POST /v1/notes', '\xf206c48ccd18a06ab405b2818fa6d104b24d6d0f9afb8ab2123a924afeed4c42', '16ce6dab6df84ab:3', 1, 0, 1, 1798947301119, 1799033701119);
INSERT INTO surefoot.claims VALUES ('\x53d7a5c4c36c39f62fb65fb6d2f9bcfa6460b85de1e581ee402f664c69658df3', '103e344b96b8db170ff18d4596597cfd', 'a1769b43835e7eb804f53ce8d2221ab2', 'POST /v1/notes', '\xe3227a4faed9d5a4428f53355d43d4cddc7c9f5df8f2170676dc13011be50c83', '16ce6dab6df84ab:4', 1, 0, 1, 1798947301126, 1799033701126);
INSERT INTO surefoot.claims VALUES ('\x45a55a220741ef395be75215ecd9d6801f1a23dd057061dc7dd771d74838f6d0', '103e344b96b8db170ff18d4596597cfd', 'a1769b43835e7eb804f53ce8d2221ab2', 'POST /v1/forms', '\x9e7fb99b9a7737a9d1ebb4d52cb147ef9e51ef6e04f125f6978052a608175a7f', '16ce6dab6df84ab:5', 1, 0, 1, 1798947301140, 1799033701140);
INSERT INTO surefoot.claims VALUES ('\x83d42caf26c8303fe14c709659f41c806fc60c42768a311fe64f880ae15e0e4a', '103e344b96b8db170ff18d4596597cfd', 'a1769b43835e7eb804f53ce8d2221ab2', 'POST /v1/forms', '\x0d6c3acb598a00daf7916a4efb9599afa2f52f96a80617b55b7b21c4efe7380d', '16ce6dab6df84ab:6', 1, 0, 1, 1798947301148, 1799033701148);
INSERT INTO surefoot.claims VALUES ('\x9a6f54b7d6352e0030a86a58541c861bdf5617397da5ba70bbff941063b20188', '103e344b96b8db170ff18d4596597cfd', 'a1769b43835e7eb804f53ce8d2221ab2', 'POST /v1/regrets', '\xf9bc4348a746a91f1927467fd2021b7c1fe0afbdc7a9de2e147c520c86a3a10d', '16ce6dab6df84ab:7', 1, 0, 1, 1798947301157, 1799033701157);
INSERT INTO surefoot.claims VALUES ('\x79eb959af76c4d49401bba1c27928a084b0cdeab6aceddd75fd880e89ff19d5f', '103e344b96b8db170ff18d4596597cfd', 'a1769b43835e7eb804f53ce8d2221ab2', 'POST /v1/mails', '\x608b2bf83dde87c169c9c5c09358bfebe95b0f1f2572ad57431ca1ecea484ba8', '16ce6dab6df84ab:8', 0, 0, 1, 1798947301170, 1799033701170);
INSERT INTO surefoot.claims VALUES ('\x2c6d38c6d788745423bd4ffe76f6fa9f276f95e958978ee487880bf3a10f3068', '103e344b96b8db170ff18d4596597cfd', 'a1769b43835e7eb804f53ce8d2221ab2', 'POST /v1/letters', '\xa8a8cebb259afc35f4bd1413fd4e46acdecf7b5998d76bd7b11e0b020dd6e60f', '16ce6dab6df84ab:10', 1, 0, 1, 1798947301269, 1799033701269);
INSERT INTO surefoot.claims VALUES ('\x11795b56ffe38d0217de9dad994d51e46b1435798ffeda3229c7240432df9d7e', '103e344b96b8db170ff18d4596597cfd', 'a5e50ee42f1a40148dc61c2dac78a9d6', 'POST /v1/accounts/{id}/notes', '\x55ec96515b32322558f6fd98cd49dd2b3779210a9b8dd413296ea61ef4a6e14d', '16ce6dab6df84ab:11', 1, 0, 1, 1798947301278, 1799033701278);
INSERT INTO surefoot.claims VALUES ('\xc6088ff22c270f1920948368a90eb67f1393b82e53e932578d7cc368bf650c2b', '103e344b96b8db170ff18d4596597cfd', 'a1769b43835e7eb804f53ce8d2221ab2', 'POST /v1/copies', '\x3f1d30424fcde72f0bb6cb420281edd705d8cd562fa969f35b590ac365561db1', '16ce6dab6df84ab:13', 1, 0, 1, 1798947301301, 1799033701301);
INSERT INTO surefoot.claims VALUES ('\xecfb2daa2e9fc08d9e2387b60b074dd42fefa7989a1f249fd29f9fbd8f7c194c', '103e344b96b8db170ff18d4596597cfd', 'a1769b43835e7eb804f53ce8d2221ab2', 'POST /v1/imports', '\xfe547cb3eb3a882f4612d72ca3cae2159785d75fd95eecd009e481f9ae25df05', '16ce6dab6df84ab:15', 1, 0, 1, 1798947301323, 1799033701323);
INSERT INTO surefoot.claims VALUES ('\x3da3b5b06e44117b77b7ca00fbad3e18a2261a8ef298dd3e8ba6b130dd582de7', '103e344b96b8db170ff18d4596597cfd', 'a1769b43835e7eb804f53ce8d2221ab2', 'POST /v1/reminders', '\xdab5d30bd48c3764a0d4465070ec5c977472c877476ff251d1a1c77fa8ba49f6', '16ce6dab6df84ab:17', 1, 0, 1, 1798947301460, 1799033701460);
INSERT INTO surefoot.claims VALUES ('\xec34817199b8a7e153a560044a6c8358f544b3874833d7a69579959a19959645', '103e344b96b8db170ff18d4596597cfd', 'a1769b43835e7eb804f53ce8d2221ab2', 'POST /v1/copies', '\x6f78db5fd2379c5c4013e4c4e2a1388b1b7da9ceaee6995139762bb52cf9607c', 'db1191c9bd3d8da:1', 1, 0, 1, 1798947301941, 1799033701941);
INSERT INTO surefoot.durable_counters VALUES ('{103e344b96b8db170ff18d4596597cfd:a1769b43835e7eb804f53ce8d2221ab2}:stored-on-20821', 8257, 1799120102131);
INSERT INTO surefoot.durable_counters VALUES ('{103e344b96b8db170ff18d4596597cfd:a1769b43835e7eb804f53ce8d2221ab2}:GET /v1/reports:2629746:24324', 2, 1804206794531);
INSERT INTO surefoot.idempotency_keys VALUES ('103e344b96b8db170ff18d4596597cfd', 'a1769b43835e7eb804f53ce8d2221ab2', 'POST /v1/notes', '\xc8a811528b76bca11b273f86405718326517183109fa2b185871f291ded627c7', '\x9a3c36bfd1c88d5c54d63261c27fa8eea912313a11d5d304435ee570f70b9fba', 'done', '16ce6dab6df84ab:2', NULL, 201, '\xac4b0f8c7d15888b41705568d29ec878e09e33a80bdb9a53af7e7a24b16a9229953961abeba160205069dabbfd5f3991eb57ff46b14eebd408deeefb0e12f408c5bf6a15e20b2ed47adc93f9d136dc783d9b4773478c448a6d39b458b3324a3062080d436452bd2b7246595e27e3792745c11337d79e287af2254d9357eb6a25bb77dc38486a649c1a0e4755c476b9b507888a71db718414558d4126f96ee0f8bef6b8721544e6dd610ee087fb41af7c9c7b952d0ebf032ff1b99588c277a8993f6d60ff1bd31e61390838d4d9e761295c2e1f11087fb1f7fb4ca910cd9a7d', NULL, 1798947301095, 1799033701095);
INSERT INTO surefoot.idempotency_keys VALUES ('103e344b96b8db170ff18d4596597cfd', 'a1769b43835e7eb804f53ce8d2221ab2', 'POST /v1/notes', '\xd775f717128ad28601c9442058c96c049560593d4585a388d37faf730bac0d6b', '\xf206c48ccd18a06ab405b2818fa6d104b24d6d0f9afb8ab2123a924afeed4c42', 'done', '16ce6dab6df84ab:3', NULL, 201, '\xe1bef6cd4181b98fc0132d5c3d4fd042266745fc8596d8bccd0f8a16dc2e95a992bfd14ad84276295250d8bfd8d8616e65227ca92e7cf24c62ba9248adc339df57ef2af3344d6240fd8156f0ca3f5b4abbb53723f135d118faf76604a6356a16d4bd8f8752167ec8bd5cc2444eda4d02cba527b8c4d5292ce4353ac3aae9a19ed291c2bbb0c9630c9eed4ff3dfa2d6c61ba196dd8c895fd05690db5315b1c4d477f996717a5ec020cbbb2614bdd16a379c1dc45c285fbec4ea61770f21f29e3cf3ef0b72a4f6e6b3f1b8d027b979f62fbd18a41b741e7989ff8e44adb0', NULL, 1798947301121, 1799033701121);
INSERT INTO surefoot.idempotency_keys VALUES ('103e344b96b8db170ff18d4596597cfd', 'a1769b43835e7eb804f53ce8d2221ab2', 'POST /v1/notes', '\x53d7a5c4c36c39f62fb65fb6d2f9bcfa6460b85de1e581ee402f664c69658df3', '\xe3227a4faed9d5a4428f53355d43d4cddc7c9f5df8f2170676dc13011be50c83', 'done', '16ce6dab6df84ab:4', NULL, 201, NULL, 'surefoot-responses/499733/4eef7133eb9728c239a67af9a84a3ce5', 1798947301128, 1799033701128);
INSERT INTO surefoot.idempotency_keys VALUES ('103e344b96b8db170ff18d4596597cfd', 'a1769b43835e7eb804f53ce8d2221ab2', 'POST /v1/forms', '\x45a55a220741ef395be75215ecd9d6801f1a23dd057061dc7dd771d74838f6d0', '\x9e7fb99b9a7737a9d1ebb4d52cb147ef9e51ef6e04f125f6978052a608175a7f', 'done', '16ce6dab6df84ab:5', NULL, 201, '\x31a7bf78d9cf3cf61b2d80aeb30d7437017673af169539f786bc24b4c3a5d1aea9f20cc3d692b67218fa59109cd01590d9b8a6046c35da952d93072b1562fe853f41165a1fffc628765e44af0f4008e07f673e883a22ca0752113feb81bbeba6e780c87725b7463e3fa7f4eb706655a93e1c22eacbf6d0e0101984b3088f292c72d0fcae08215f3d0deeb9ffb7fda7e26f6ac9cf67f737b5e434bc6f3c7fac67345d4dd5091dce35aaa0ce29578c7be2b6f3015615a3ce07b33afd', NULL, 1798947301142, 1799033701142);
INSERT INTO surefoot.idempotency_keys VALUES ('103e344b96b8db170ff18d4596597cfd', 'a1769b43835e7eb804f53ce8d2221ab2', 'POST /v1/forms', '\x83d42caf26c8303fe14c709659f41c806fc60c42768a311fe64f880ae15e0e4a', '\x0d6c3acb598a00daf7916a4efb9599afa2f52f96a80617b55b7b21c4efe7380d', 'done', '16ce6dab6df84ab:6', NULL, 201, '\x7154119af097f117f820ca8197ab132a9d33fd4c52e3ed8a42b5a90ead8bb1fe8ab2ccbec879df443449f7661e917abb4a29d17d8ffefce9b0ffd938e9ef3a8ed4db7588749f2608ea10a8f04a7ea6602852c29103cfe1da8208ad39c2091ee8f58e69ba33cee5876ffae13811acfa302e4f88d1882b4bd2d1f89eb93e46fd0ed9dc30b77eb9f535238b27a9bfbafa8b5c1ae7f56e906464262e5bb05f564f90c263b25b750fef187a5fbbed01ada0314ff2696e2cbb603b6cbb9f', NULL, 1798947301150, 1799033701150);
INSERT INTO surefoot.idempotency_keys VALUES ('103e344b96b8db170ff18d4596597cfd', 'a1769b43835e7eb804f53ce8d2221ab2', 'POST /v1/regrets', '\x9a6f54b7d6352e0030a86a58541c861bdf5617397da5ba70bbff941063b20188', '\xf9bc4348a746a91f1927467fd2021b7c1fe0afbdc7a9de2e147c520c86a3a10d', 'done', '16ce6dab6df84ab:7', NULL, 409, '\x61e8a0b4ce7055948a90faaa157c96b590d8677f85c0368e614949e0880abe18fd8de55fb5bdcba459ad7b6a55f7ac3368b55eff045268f5b99fba5172624f7c439ac9c5d99ac5e78d4bd2550dbee38c6ad37f13413c1109ec4e97bf1adf3c35e09050598689e3fc78e41bc23061ed00ef1a8b8ae612d4052c6320f655ba68762cf8eb45125fab188f102dd0e62ebca589b136643945c18e5b75b029b3d7fb74a4f29874010f4de99651363b1e763d80ba3d538cb0f5b0db7b66606b1dcd', NULL, 1798947301159, 1799033701159);
INSERT INTO surefoot.idempotency_keys VALUES ('103e344b96b8db170ff18d4596597cfd', 'a1769b43835e7eb804f53ce8d2221ab2', 'POST /v1/mails', '\x79eb959af76c4d49401bba1c27928a084b0cdeab6aceddd75fd880e89ff19d5f', '\x608b2bf83dde87c169c9c5c09358bfebe95b0f1f2572ad57431ca1ecea484ba8', 'failed', '16ce6dab6df84ab:8', NULL, 500, '\x69e525bcb03759b3ad3fd2596dbfebddbf62e0d41eebc33dd512fe1920b0f3aed1823b9a52c004bbccf37642d72b0d07e52cfcef0a3e47d9c190ea69365849b40cab20dbe1a7283bf9c16e18e1697c2c23e55e306a6b28737015eef1a2279a5f18d9385976d9d7961e78d963f5a9be15618b33b8a5b97d3cfa2b90becb5b22f1b716186187fe329c24acba5592737c06782a675d57df2c892e3a107b8570b38afb13f26b9da7858905237e5f8e20cf6e446e6e440e7bac571bcf8232cb711aea', NULL, 1798947301171, 1799033701171);
INSERT INTO surefoot.idempotency_keys VALUES ('103e344b96b8db170ff18d4596597cfd', 'a1769b43835e7eb804f53ce8d2221ab2', 'POST /v1/letters', '\x2c6d38c6d788745423bd4ffe76f6fa9f276f95e958978ee487880bf3a10f3068', '\xa8a8cebb259afc35f4bd1413fd4e46acdecf7b5998d76bd7b11e0b020dd6e60f', 'done', '16ce6dab6df84ab:10', NULL, 500, '\x750afdfa1bc6646b825eca8e0fede49f47a676f9b03a9ca2395a99db56927c7c4a3afca576f971415a2028c2991f19ae716a8024ff616681318e34f8914d706e7eda45eb8aae6348f2a2cbec115bcc706f4342ce8f6cd233edd8bdaaf203f894316b7d84bc19dd373908bacb872558afa8207a633e1960d3e704fdb5058142078d2a43422ba0b5830c075da6a607ffd0d5c91b39c3a64fce8028736915598885d5808a3cb7929d03e4e1b9ff91963ca2ea2a6d88e0a4bc6e2997b4f6c85bc7fd', NULL, 1798947301271, 1799033701271);
INSERT INTO surefoot.idempotency_keys VALUES ('103e344b96b8db170ff18d4596597cfd', 'a5e50ee42f1a40148dc61c2dac78a9d6', 'POST /v1/accounts/{id}/notes', '\x11795b56ffe38d0217de9dad994d51e46b1435798ffeda3229c7240432df9d7e', '\x55ec96515b32322558f6fd98cd49dd2b3779210a9b8dd413296ea61ef4a6e14d', 'done', '16ce6dab6df84ab:11', NULL, 201, '\xc383db51efb11a36e8e6b14abaacb22c814ef89b52c5760c8ddef87846f4d9644de328dec3fbbb1e249c6dbb1fe3d5716ff3e97dce0db198ef766a78cf2e304aa46889f4534189b1166958a8d8828a818370ab42ade41565c0bd8009832517c63a51076ad166d8185bf943989d14ef1072226cdb88cabe006593f3d22f1147a34fda9caa855f561100969582947878197ad5277dacebc0dfcd7fdadd48f9b0c4dcb3d25676dfef35fc364e10e003e29251588444577cd1dfc875de', NULL, 1798947301281, 1799033701281);
INSERT INTO surefoot.idempotency_keys VALUES ('103e344b96b8db170ff18d4596597cfd', 'a1769b43835e7eb804f53ce8d2221ab2', 'POST /v1/copies', '\xc6088ff22c270f1920948368a90eb67f1393b82e53e932578d7cc368bf650c2b', '\x3f1d30424fcde72f0bb6cb420281edd705d8cd562fa969f35b590ac365561db1', 'done', '16ce6dab6df84ab:13', NULL, 202, '\xf1b46e23251970e02985b7cb1a1321d5dec88810f663901945c53257cc4637c82a62f334ab984b6c6e394ac2fe2cd0cbf7a74bda08383e8ff63e6dbc5f4b3745e795ba10685dd72efe20f91cf0b36cb2a69f5e79ba79bd86bdac31da828fe961e1d36d3d0a7f71765ecd185162e04df6f4d02e219d633d6f28e56ef080cd6fd1b3ed5230afdf481d18f9cd36b8997a20da4fb53c875097c8f25710a74a833db73da7c0d3c7fb3650345c087a8c1314ca9a81135bdd27fe63f4c863465fd61d01866f23308bc5304b1adb64e593ff5bacee7aa7333b0d29c4f6b27f187981bc624b51a2d3bcaf47e3e55c90ded14229bfe2d5e2eca29d8a2073bb6f6fec351d9bd984ecd2bcb86d2ee142f6e31638dacc784d9976922ab7882bb40ffdcd4f0fdad7b4c70c49de9e45620ca497feca0c5357852bc9a8a7395a3b194f34fcb6291dacdd2b', NULL, 1798947301305, 1799033701305);
INSERT INTO surefoot.idempotency_keys VALUES ('103e344b96b8db170ff18d4596597cfd', 'a1769b43835e7eb804f53ce8d2221ab2', 'POST /v1/imports', '\xecfb2daa2e9fc08d9e2387b60b074dd42fefa7989a1f249fd29f9fbd8f7c194c', '\xfe547cb3eb3a882f4612d72ca3cae2159785d75fd95eecd009e481f9ae25df05', 'done', '16ce6dab6df84ab:15', NULL, 202, '\xeb59c03b20f53c972f5de2bff97473772aefa97c233555bae0e29d0bc41a0bc5b7de992f4d6f0702882183cca1dc907ccc24e969e1c0f3c0c1cffb652ccc3def9c49900ca72a803c987e184a4a470967faf1b032c0a82846071fc8346cb80a2193e5f31e27d65b61e35e81d79a7d63034a14625fac9d11d1ac62b7cccb783f210840e222354b362206b5d04fcc2f9f86a5f84f88090d57d51723287a8b3cc024d70c82de0609f0cac3cc4a803d37fca090fcc569bc89836154f4ec16056378605f6531ae8e9d01c79a65d5da64f375a3ba2ee03607d435de127d7968c9b615f0f4c5b6b88e8f846366191f8e0a67f7545f9360111d0bfa6b164d7aa89c917022807f62ac6d3e0c271a36118cf46b7f12f714cc3b6908368f5ff663f70149d6690909576fad391ba2a7e8087c1d422dc0a650c0f67fbd5ff634534057633d6c07849eb7', NULL, 1798947301327, 1799033701327);
INSERT INTO surefoot.idempotency_keys VALUES ('103e344b96b8db170ff18d4596597cfd', 'a1769b43835e7eb804f53ce8d2221ab2', 'POST /v1/reminders', '\x3da3b5b06e44117b77b7ca00fbad3e18a2261a8ef298dd3e8ba6b130dd582de7', '\xdab5d30bd48c3764a0d4465070ec5c977472c877476ff251d1a1c77fa8ba49f6', 'done', '16ce6dab6df84ab:17', NULL, 202, '\xcaf2d3c1df5261f0539a72f26c9e7edd61fbf1463d7d806ad21ce504b4cb8750a4ce8292202fe639d364a9ceac40ecce89c2540442d858ceece940c64383429b4901bf3005607b6975d90adde1c5710eed503482c1d59fc2bc8a2c28b80bb05f9dc0d887bc6858f1012f86673ac4e33b08edd6a97fdcabd5ae6ca68f14646827aa1281ea21b0230341b166dcc6f4cc2efd8f9c192ffbdc95cbf7a366d65e3f50d45118315c330b91be5344c1fc579c53e2b060bc868a685db1fc211d8cc181f274cf3c9003759ba4a0617cd9589030e024045cd5d785b5a614a08a504466a65992a9531595efa193bb259569620da6b168de558b1d17ea5442593dfe9bd6ab560e144d1e4e251b4d205b472d906f334006d18c7e50722368b4805618399081bb35f8a8dbd482c8564c8c1ead49004d6eab3ed61da1455befea09c9f374941bb724b3da', NULL, 1798947301466, 1799033701466);
INSERT INTO surefoot.idempotency_keys VALUES ('103e344b96b8db170ff18d4596597cfd', 'a1769b43835e7eb804f53ce8d2221ab2', 'POST /v1/copies', '\xec34817199b8a7e153a560044a6c8358f544b3874833d7a69579959a19959645', '\x6f78db5fd2379c5c4013e4c4e2a1388b1b7da9ceaee6995139762bb52cf9607c', 'done', 'db1191c9bd3d8da:1', NULL, 202, '\x4785ec9b8db86ec9409eb53ca075a6639611affa82aa1e1611bd5093ecd06455bd1d39d10593caa82593f97017a4f3fc8525dcda962d1bf5de72295df393d4e217efe3c5094111985141843dce0f7dc098ad70c5e559136c094373553e771f839ee17e47f5cba389c27ae15a440f3eaa6a173f6d6bfa28f52e675cdda6a029f7d0ab39e8b82b981be3d38ad8be7948df046bee69a44f64dcea0104b6985055c15a38c56352a73f021850898e1524ae4ebaa64c2a2fab190482f785ee71ea1f57606e8b9dc751cfaedc88e544fc491d277cee7e99dce9472f06c20cab1d8775fe22ceaba930fc88684f67c895a616da4ed86f0f8456f91e5d6be86c4dd143367eee40b8f54bb00978e8a60dada2fc835e7a1914568db59a7c9f53a922892d09148c4f79742bb40ef48379202c7541b40d716d724a97cc492c3ed90fe0d2cf7581bffbb3', NULL, 1798947301949, 1799033701949);
INSERT INTO surefoot.operation_parts VALUES ('01MBCSTSYCRA1FF2RPQYS4WTYA', 0, '\x35fe5d788c9a65c146e7cd1d67cbd48fd5f166b48248341e42e9c3adb3312a55c7d4e142fcc1a29df21574e057ed055ad319dcae36c0d0c2f1bc57fef6ee736f7c46a57055365e17a6788a00c396540943110c');
INSERT INTO surefoot.operation_parts VALUES ('01MBCSTSYCRA1FF2RPQYS4WTYA', 1, '\x76eeb2f17affb917e066665279ed570ed9da4b04c6f506b421aee7bf964f52327fcdc119f7a3293718fe0359e381fce16435018fd5c0f46789a06c36066c90c635fa1d3e7420237a825f1abde9e59f0f5dc2e8fd4b2199e7ef62a2d2c81e15aa7d744693c3343006f168f3ee3404c2979d33dbd9a9e5dd3b0380a49731cced45cd9af973acd6e9ace2beca7b60b6c2f37ba417d121cf31aa2ace39b23fdaff10c41332f8688a1b1fda329c9e433ca07a');
INSERT INTO surefoot.operation_parts VALUES ('01MBCSTSXNS5PR01G94BT0GSES', 0, '\xc0b4a6e26f68cadc443092c8962a9e7bf16fa955f17c26d17d4c0e50124485bdd1e3458b44');
INSERT INTO surefoot.operation_steps VALUES ('01MBCSTT2NM7M19Y9QHDF6RXCX', 0, '\xa4b51f07085962a070cbf57b666ca4ab9191cdccabecb2ad6a431d9effdf75bb492324a13f2334ace5954fd00eb97ce5026fddce4e6eeef36aad671c854da381d9f647ceb0a603c95f934c0618eced4ea2f6362f25f469f3d5e3e8f28da06eb4adf86abdec3304cbe620dba16429b826feddd3f460f2a71ae7cc2d0e14c4bb79afd941d75cd5c3914c63e952b8a1086d171ecf1a4fd05b760cfa7b407ba6f706e863151cae00a92b248d9de8d03d02a14efb7d5012c0cade037a62967f5c543b83708ab0b927ae9faa');
INSERT INTO surefoot.operation_steps VALUES ('01MBCSTT2NM7M19Y9QHDF6RXCX', 1, '\x4150e78dd6f0c6b13d32ce0ddc5932268e736fa01cde24305c94a123829686c6967fc310e349b2486bb15bee39cb19bc26713e73941eac51c8a190e5af9ea77c2b5bb033dfd94ddeb703eac83a10f13b5e2ccb7194bfa95755dd023208370ecba4edeb40c1a1a78101a0a0206059ac8dfc456e13053b6b347ced59cd2e1a4bc6da5f2213bf309af1ecb01d53d0dc927ccc27c06d142d7de1399f1d4e16672c765caefdfedd22c78294460f');
INSERT INTO surefoot.operations VALUES ('01MBCSTSXNS5PR01G94BT0GSES', '*notes.copy', '103e344b96b8db170ff18d4596597cfd', 'a1769b43835e7eb804f53ce8d2221ab2', 'SUCCEEDED', NULL, NULL, '\x3f5853888fdc055a3baa9a728a889d46ba48f2d9b1dbe7df9c258575cea87707440231b49344f57c11a4ace58f0f1344016d932bc4606a5dfa65d799679087421d73a8b0f65fcb043d5d9fe41ec76d7f83c609fba1f29833a7c00f77fae07cdcb0e66f409959132b0cbc13455a3da4f647586becc929c8b082e089395b2bdda84d718585c5723fbd3da74b9229ea7e4e8ccc177e57b40c1d66951d52051e7863958b9abbd92397818e6078a19664d0764815a6618629e39b33f051bed06eaa03c6b94cef35d453233fd6714692794c93', 0, NULL, NULL, NULL, 1798947301303, 1799552101398, NULL, NULL, NULL, 1, 1, 1, 0, NULL, 1798947301310, 0, '\x93a2fde1273f366b303b1cf4bcb0df14ea5524f80198d52bf986f364657aab51b5b7d571e32c601dd5e2f9c8adacb44d6bc9ebfc66935912f7f3d0369a5474bd12acfbc00823b463bec384595b', NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO surefoot.operations VALUES ('01MBCSTSYCRA1FF2RPQYS4WTYA', '*notes.import', '103e344b96b8db170ff18d4596597cfd', 'a1769b43835e7eb804f53ce8d2221ab2', 'FAILED', NULL, 2, '\x768d62a89d1c2828a280e519ad7cbeb3f29bab3f9a1d4ef1c3d509a65108cad4bb9cc7759e9d8f8e639868d8ebe5651b33937eccad9c156427ac8bf01568f1351234c4d123055c03cb4287c558bed39e9b718a6edd0bc259e01e37e8012f2d716bcc8bfb6988231e2ccd32d7e634c6c8778a4b9177698a893bdfd29dd01461f77c0871c0b01116be5bb88220ba2a98f2cc3dc2647d66b64dab3bb8e92cdba9d9499101591b3404e2a03b3455b7957a498a37492049d33a0b19e2ae952679f7d96a16c9fa4a512cd1556abab381569b78a3398064ae614524232c2157016cca84', 0, NULL, NULL, NULL, 1798947301325, 1799552101399, NULL, NULL, NULL, 1, 1, 1, 0, NULL, 1798947301392, 0, '\x922c11047509c3de962f54351a70ede04ec6386835e4dd2d0449e1aeead7d229c323f72f7bf12e35a646b8664745f626daa365d809a6abb5ce7f93b1883180a398cb404b2f614d145e999b648d7a37a4669baee6f68d358afef4fbc6', NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO surefoot.operations VALUES ('01MBCSTT2NM7M19Y9QHDF6RXCX', '*notes.remind', '103e344b96b8db170ff18d4596597cfd', 'a1769b43835e7eb804f53ce8d2221ab2', 'PENDING', '\xb2a209a90e435837c348dc158b315a8e5ecb322ea51fca039387a261617c29d11c04004733784e9664658b3d5eca0113a77904b9810df6a02125bef8e38128b43d3403607d4a3a2af0f431e2163aea13aabe', NULL, NULL, 0, NULL, NULL, NULL, 1798947301464, 4611686018427387904, 1798950901507, NULL, NULL, 0, 1, 1, 0, NULL, 1798947301472, 0, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO surefoot.operations VALUES ('01MBCSTTHN7THBNAWM9Y5PSRAP', '*notes.copy', '103e344b96b8db170ff18d4596597cfd', 'a1769b43835e7eb804f53ce8d2221ab2', 'PENDING', '\xd0d77feabb80ff9842de807471115205e36d1cbbbc43a689dad18de94cd10a5c8cffef6e7449e079e723eaf249c4846416473e1a4d448f21e2bd278fc3e166d9b07872be338d4c9dcf8354f0e03974ce66a71b', NULL, NULL, 0, NULL, NULL, 1798947301944, 1798947301944, 4611686018427387904, NULL, NULL, NULL, 0, 0, 1, 0, NULL, NULL, 0, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO surefoot.secret VALUES (1, '\x321b062eacb6563cc968840fd3d3c4c46eea4c91e2d3aeaedb8f578469572db20eb5a8bef64749b4f2fc3c1767ae43c75125f4dfd736306a1a98927ef6ebf9917b6aa4ecbe6969be2c85b55fbb', true);
INSERT INTO surefoot.version VALUES (1);
INSERT INTO surefoot.version VALUES (2);
INSERT INTO surefoot.version VALUES (3);
INSERT INTO surefoot.workers VALUES ('16ce6dab6df84ab', 1798947301546, 1, 18, '');
INSERT INTO surefoot.workers VALUES ('db1191c9bd3d8da', 1798947302107, 1, 16, '');
SELECT pg_catalog.setval('public.notes_id_seq', 11, true);
ALTER TABLE ONLY public.notes
    ADD CONSTRAINT notes_pkey PRIMARY KEY (id);
ALTER TABLE ONLY surefoot.aliases
    ADD CONSTRAINT aliases_pkey PRIMARY KEY (kind, name);
ALTER TABLE ONLY surefoot.claims
    ADD CONSTRAINT claims_pkey PRIMARY KEY (key_digest);
ALTER TABLE ONLY surefoot.counters
    ADD CONSTRAINT counters_pkey PRIMARY KEY (name);
ALTER TABLE ONLY surefoot.durable_counters
    ADD CONSTRAINT durable_counters_pkey PRIMARY KEY (name);
ALTER TABLE ONLY surefoot.heartbeats
    ADD CONSTRAINT heartbeats_pkey PRIMARY KEY (owner);
ALTER TABLE ONLY surefoot.idempotency_keys
    ADD CONSTRAINT idempotency_scope UNIQUE (tenant, principal, use_case, key_digest);
ALTER TABLE ONLY surefoot.idempotency_keys REPLICA IDENTITY USING INDEX idempotency_scope;
ALTER TABLE ONLY surefoot.operation_events
    ADD CONSTRAINT operation_events_pkey PRIMARY KEY (operation, number);
ALTER TABLE ONLY surefoot.operation_parts
    ADD CONSTRAINT operation_parts_pkey PRIMARY KEY (operation, number);
ALTER TABLE ONLY surefoot.operation_signals
    ADD CONSTRAINT operation_signals_pkey PRIMARY KEY (operation);
ALTER TABLE ONLY surefoot.operation_steps
    ADD CONSTRAINT operation_steps_pkey PRIMARY KEY (operation, number);
ALTER TABLE ONLY surefoot.operations
    ADD CONSTRAINT operations_pkey PRIMARY KEY (id);
ALTER TABLE ONLY surefoot.schedules
    ADD CONSTRAINT schedules_pkey PRIMARY KEY (name);
ALTER TABLE ONLY surefoot.secret
    ADD CONSTRAINT secret_pkey PRIMARY KEY (id);
ALTER TABLE ONLY surefoot.version
    ADD CONSTRAINT version_pkey PRIMARY KEY (number);
ALTER TABLE ONLY surefoot.workers
    ADD CONSTRAINT workers_pkey PRIMARY KEY (id);
CREATE INDEX counters_expiry ON surefoot.counters USING btree (expires_at);
CREATE INDEX durable_counters_expiry ON surefoot.durable_counters USING btree (expires_at);
CREATE INDEX idempotency_expiry ON surefoot.idempotency_keys USING btree (expires_at);
CREATE INDEX idempotency_failed ON surefoot.idempotency_keys USING btree (created_at) WHERE (status >= 500);
CREATE INDEX idempotency_unanswered ON surefoot.idempotency_keys USING btree (created_at) WHERE (status IS NULL);
CREATE INDEX operations_asleep ON surefoot.operations USING btree (wake_at) WHERE (wake_at IS NOT NULL);
CREATE INDEX operations_awaited ON surefoot.operations USING btree (awaited_until) WHERE ((awaited_until IS NOT NULL) AND (status = 'PENDING'::text));
CREATE INDEX operations_by_caller ON surefoot.operations USING btree (principal, id);
CREATE INDEX operations_by_name ON surefoot.operations USING btree (((ltrim(name, '+*'::text) || ' '::text)), lower(status), id);
CREATE INDEX operations_by_status ON surefoot.operations USING btree (lower(status), id);
CREATE UNIQUE INDEX operations_children ON surefoot.operations USING btree (parent, parent_step, place) WHERE (parent IS NOT NULL);
CREATE INDEX operations_due ON surefoot.operations USING btree (due_at) WHERE (due_at IS NOT NULL);
CREATE INDEX operations_expiry ON surefoot.operations USING btree (expires_at, status) WHERE (expires_at IS NOT NULL);
CREATE INDEX operations_leased ON surefoot.operations USING btree (lease_until) WHERE (lease_until IS NOT NULL);
CREATE INDEX operations_running ON surefoot.operations USING btree (claimed_at) WHERE (claimed_at IS NOT NULL);
CREATE UNIQUE INDEX operations_slots ON surefoot.operations USING btree (ltrim(name, '+*'::text), slot) WHERE ((slot IS NOT NULL) AND (status = 'RUNNING'::text));
CREATE INDEX operations_turns ON surefoot.operations USING btree (ltrim(name, '+*'::text), ((tenant || principal)), due_at) WHERE ((status = 'PENDING'::text) AND (wake_at IS NULL));
CREATE INDEX operations_unfinished_children ON surefoot.operations USING btree (parent, id) WHERE ((parent IS NOT NULL) AND (input IS NOT NULL));
CREATE UNIQUE INDEX operations_unique ON surefoot.operations USING btree (unique_key) WHERE ((unique_key IS NOT NULL) AND (input IS NOT NULL));
CREATE INDEX operations_unknown ON surefoot.operations USING btree (id) WHERE ((status = 'FAILED'::text) AND (input IS NOT NULL));
CREATE INDEX operations_unreported ON surefoot.operations USING btree (parent) WHERE ((is_reported = 0) AND (input IS NULL));
CREATE TRIGGER refuse_old_claim BEFORE INSERT ON surefoot.idempotency_keys FOR EACH ROW WHEN ((new.state = 'running'::text)) EXECUTE FUNCTION surefoot.refuse_old_claim();
